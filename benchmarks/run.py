"""Run the benchmarks and print a Markdown table for each: `python benchmarks/run.py [NAME ...]`.

Needs tfless and its peers in this environment (see docs/performance.md), and an otherwise idle machine.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from harness import QUIET

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale or unit == "µs":
            return f"{seconds / scale:.3g} {unit}"


def table(name, scratch):
    print(f"\n### {name}\n\n| Work | tfless | Peer | Peer's time | Speed-up | Target | Note |")
    print("|---|--:|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for row in import_module(f"bench_{name}").run(Path(folder)):
            theirs = ratio = target = ""
            if row.theirs is not None:
                theirs, ratio = duration(row.theirs), f"{row.theirs / row.ours:,.2f}x"
            if row.target is not None:
                target = f"{row.target:.3g}x" + " **missed**" * (row.theirs / row.ours < row.target)
            cells = (row.work, duration(row.ours), row.peer, theirs, ratio, target, row.note)
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; default: all")
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="a folder on disk, with 20 GB free")
    args = parser.parse_args()
    if len(args.names) == 1:
        table(args.names[0], args.scratch)
    else:
        # A process each, so that one benchmark's heap and imports do not colour the next.
        for name in args.names or NAMES:
            subprocess.run([sys.executable, __file__, name, "--scratch", args.scratch], env=QUIET, check=True)
