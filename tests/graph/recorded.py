"""TensorFlow's committed verdicts: for each model and loader, one of the judge's marks for each release."""

import json

from graph.cases import GRAPHS
from graph.judge import LOADS, MISBEHAVES, REFUSED

from tfless import graph, ops

VERDICTS = GRAPHS / "verdicts.json"
UNKNOWN = "?"


def read():
    """{(model, loader): {release: mark}}"""
    stored = json.loads(VERDICTS.read_text(encoding="utf-8"))
    releases = stored["releases"].split()
    verdicts = {}
    for key, marks in stored["models"].items():
        name, loader = key.rsplit(" ", 1)
        pairs = zip(releases, marks, strict=True)
        verdicts[name, loader] = {release: mark for release, mark in pairs if mark != UNKNOWN}
    return verdicts


def write(verdicts):
    releases = ops.releases()
    models = {}
    for (name, loader), row in sorted(verdicts.items()):
        models[f"{name} {loader}"] = "".join(row.get(release, UNKNOWN) for release in releases)
    text = json.dumps({"releases": " ".join(releases), "models": models}, indent=1)
    VERDICTS.write_text(text + "\n", encoding="utf-8", newline="\n")


def our_marks(models, loader):
    """What tfless expects of each release. A file loads if each of its tag sets does."""
    marks = dict.fromkeys(ops.releases(), LOADS)
    for model in models:
        for problem, releases, _ in graph.findings(model, loader=loader):
            for release in releases:
                if problem.effect == "stops loading":
                    marks[release] = REFUSED
                elif problem.effect in ("fails when run", "wrong results") and "probe" in model.signatures:
                    marks[release] = MISBEHAVES if marks[release] == LOADS else marks[release]
    return marks


def disagreements(models, loader, marks):
    """The releases on which tfless differs from `marks`."""
    ours = our_marks(models, loader)
    return [release for release, mark in marks.items() if mark != ours[release]]
