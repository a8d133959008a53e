"""Pack the op lists that `collect_op_lists.py` saved into the package's registry file.

python scripts/build_op_registry.py FOLDER
"""

import gzip
import json
import sys
from pathlib import Path

from tfless.ops.registries import signature_only
from tfless.proto.schema import message_class, parse

TARGET = Path(__file__).parent.parent / "src/tfless/ops/registry.pb.gz"


def read_releases(folder):
    """Each release's facts and its definitions by name, oldest first."""
    for path in sorted(folder.glob("*.json"), key=lambda path: [int(part) for part in path.stem.split(".")]):
        ops = parse("op", "OpList", path.with_suffix(".pb").read_bytes()).op
        yield json.loads(path.read_text()), {op.name: signature_only(op) for op in ops}


def build_archive(releases):
    names = sorted({name for _, ops in releases for name in ops})
    # An op's revisions lie side by side, where they compress best.
    definitions = dict.fromkeys([b"", *(ops.get(name, b"") for name in names for _, ops in releases)])
    numbers = {definition: number for number, definition in enumerate(definitions)}
    archive = message_class("op_archive", "OpArchive")(name=names, definition=definitions)
    for facts, ops in releases:
        archive.release.add(**facts, definition=[numbers[ops.get(name, b"")] for name in names])
    return archive


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    archive = build_archive(list(read_releases(Path(sys.argv[1]))))
    size = TARGET.write_bytes(gzip.compress(archive.SerializeToString(), mtime=0))
    print(
        f"{len(archive.release)} releases, {len(archive.name)} ops, "
        f"{len(archive.definition) - 1} definitions, {size:,} bytes"
    )
