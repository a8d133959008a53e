"""Ask TensorFlow releases which models they load, and print how far `tfless check` agrees.

    python scripts/record_graph_verdicts.py [PYTHON ...]

Each PYTHON has one release, whose column of tests/data/graphs/verdicts.json is replaced. The recipes in
collect_op_lists.py install them. Needs a system with fork, and the public test files in ../shared.
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from graph import cases, judge, recorded

from tfless import ops


def record(python, paths):
    os.environ["TFLESS_RECORDED_PYTHON"] = python
    release, errors = judge.verdicts("RECORDED", paths)
    old = recorded.read()
    recorded.write({name: old.get(name, {}) | {release: error is None} for name, error in errors.items()})


def print_agreement(paths):
    verdicts = recorded.read()
    wrong = {name: recorded.disagreements(path, verdicts[name]) for name, path in paths.items()}
    print("| Release | Models | TensorFlow refuses | tfless agrees |\n|---|--:|--:|--:|")
    for release in ops.releases():
        judged = {name: row[release] for name, row in verdicts.items() if release in row}
        agreed = sum(release not in wrong[name] for name in judged)
        print(f"| {release} | {len(judged)} | {len(judged) - sum(judged.values())} | {agreed} |")
    for name, releases in wrong.items():
        if releases:
            print(f"Differs on {name} in {ops.release_ranges(releases)}")


if __name__ == "__main__":
    if not cases.corpus():
        sys.exit("the public test files are not in ../shared")
    with tempfile.TemporaryDirectory() as folder:
        paths = cases.made_to_fail(folder) | cases.fixtures() | cases.corpus()
        for python in sys.argv[1:]:
            record(python, paths)
        print_agreement(paths)
