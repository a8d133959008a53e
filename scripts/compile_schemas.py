"""Compile each `.proto` in src/tfless/proto/schemas to the `.desc` beside it. Needs the `dev` extra.

With --check, change nothing and fail if a `.desc` is out of date.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

SCHEMAS = Path(__file__).parent.parent / "src/tfless/proto/schemas"


def descriptor(schema):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "set")
        protoc = [sys.executable, "-m", "grpc_tools.protoc"]
        subprocess.run([*protoc, "-I.", f"-o{output}", schema.name], cwd=SCHEMAS, check=True)
        return FileDescriptorSet.FromString(output.read_bytes()).file[0].SerializeToString()


if __name__ == "__main__":
    for schema in sorted(SCHEMAS.glob("*.proto")):
        target, compiled = schema.with_suffix(".desc"), descriptor(schema)
        if not target.exists() or target.read_bytes() != compiled:
            if "--check" in sys.argv:
                sys.exit(f"{target.name} is out of date: run {sys.argv[0]}")
            target.write_bytes(compiled)
