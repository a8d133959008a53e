"""Ask TensorFlow releases which models they load, and print how far `tfless check` agrees.

    python scripts/record_graph_verdicts.py [--only REGEX] [PYTHON ...]

Each PYTHON has one release, whose column of tests/data/graphs/verdicts.json is replaced. The recipes in
collect_op_lists.py install them. Needs a system with fork, and the public test files in ../shared.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from graph import cases, judge, recorded

from tfless import graph, ops


def record(python, paths):
    os.environ["TFLESS_RECORDED_PYTHON"] = python
    release, answers = judge.verdicts("RECORDED", paths)
    verdicts = recorded.read()
    for question, (mark, _) in answers.items():
        verdicts.setdefault(question, {})[release] = mark
    recorded.write(verdicts)


def print_agreement(paths):
    verdicts = {(name, loader): row for (name, loader), row in recorded.read().items() if name in paths}
    models = {name: graph.load_all(path) for name, path in paths.items()}
    wrong = {}
    for (name, loader), row in verdicts.items():
        wrong[name, loader] = recorded.disagreements(models[name], loader, row)
    print("| Release | Verdicts | TensorFlow refuses | tfless agrees |\n|---|--:|--:|--:|")
    for title, releases in [*((name, [name]) for name in ops.releases()), ("all", ops.releases())]:
        asked = [(key, release) for key, row in verdicts.items() for release in releases if release in row]
        refused = sum(verdicts[key][release] == judge.REFUSED for key, release in asked)
        agreed = sum(release not in wrong[key] for key, release in asked)
        print(f"| {title} | {len(asked):,} | {refused:,} | {agreed:,} |")
    for (name, loader), releases in wrong.items():
        if releases:
            print(f"Differs on {name} ({loader}) in {ops.release_ranges(releases)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pythons", nargs="*", metavar="PYTHON")
    parser.add_argument("--only", default="", metavar="REGEX", help="only the models whose name has this")
    args = parser.parse_args()
    if not cases.corpus():
        sys.exit("the public test files are not in ../shared")
    with tempfile.TemporaryDirectory() as folder:
        every = cases.made_to_fail(folder) | cases.fixtures() | cases.corpus()
        chosen = {name: path for name, path in every.items() if re.search(args.only, name)}
        for python in args.pythons:
            record(python, chosen)
        print_agreement(chosen)
