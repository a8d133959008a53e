"""TensorFlow's committed verdicts: for each model, a "." (loads) or an "X" (refused) for each release."""

import json

from graph.cases import GRAPHS

from tfless import graph, ops

VERDICTS = GRAPHS / "verdicts.json"


def read():
    """{model: {release: whether it loads}}"""
    stored = json.loads(VERDICTS.read_text(encoding="utf-8"))
    releases = stored["releases"].split()
    return {
        name: {release: mark == "." for release, mark in zip(releases, marks, strict=True) if mark != "?"}
        for name, marks in stored["models"].items()
    }


def write(verdicts):
    releases = [release for release in ops.releases() if any(release in row for row in verdicts.values())]
    marks = {True: ".", False: "X", None: "?"}
    models = {
        name: "".join(marks[row.get(release)] for release in releases) for name, row in verdicts.items()
    }
    text = json.dumps({"releases": " ".join(releases), "models": dict(sorted(models.items()))}, indent=1)
    VERDICTS.write_text(text + "\n", encoding="utf-8", newline="\n")


def disagreements(path, verdicts):
    """The releases on which tfless differs from `verdicts`. A model loads if each of its tag sets does."""
    ours = set.intersection(*(set(graph.compatible_releases(model)) for model in graph.load_all(path)))
    return [release for release, loads in verdicts.items() if loads != (release in ours)]
