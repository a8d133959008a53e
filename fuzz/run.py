"""Fuzz the parsers: `python fuzz/run.py [TARGET ...]`. Needs atheris, pytest and tfless, on Linux.

Each target runs in a process of its own, under caps on memory and on the time for one input. Its corpus
and findings stay in the work folder, and a later run goes on from there. The exit status is 1 after a
finding; `--replay FILE` shows its traceback.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import traceback
from contextlib import chdir
from importlib import import_module
from pathlib import Path

MEMORY_CAP = 2 << 30
SECONDS_AN_INPUT = 5
sys.path.append(str(Path(__file__).parent.parent / "tests"))
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its buffers would count against the cap.


def all_targets():
    import targets

    for path in Path(__file__).parent.glob("targets_*.py"):
        import_module(path.stem)
    return targets.TARGETS


def fuzz(name, folder, seconds, inputs, is_guided):
    """Run one target in this process. libFuzzer never returns."""
    import atheris

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    corpus, findings = folder / "corpus", folder / "findings"
    # libFuzzer needs some coverage to run at all.
    with atheris.instrument_imports(include=["tfless"] if is_guided else ["mutate"]):
        from tfless import Error

        from mutate import mutate

        target = all_targets()[name]
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)

        def attempt(data):
            try:
                target(data)
            except Error as error:
                str(error)
            except Exception as error:  # Kept, one for each place, so that the run can go on.
                frames = traceback.extract_tb(error.__traceback__)
                last = [frame for frame in frames if re.search(r"(tfless|fuzz)/[\w/]+\.py$", frame.filename)]
                place = f"{Path(last[-1].filename).stem}-{last[-1].lineno}"
                (findings / f"{type(error).__name__}-{place}").write_bytes(data)

        # The package imports on first use, which would otherwise be timed as part of an input.
        for seed in corpus.glob("seed-*"):
            attempt(seed.read_bytes())
        length = f"-runs={inputs}" if inputs else f"-max_total_time={seconds}"
        flags = [length, f"-timeout={SECONDS_AN_INPUT}", "-print_final_stats=1"]
        if not is_guided:
            flags.append("-keep_seed=1")
        atheris.Setup(
            [sys.argv[0], str(corpus), f"-artifact_prefix={findings}/", *flags],
            attempt,
            custom_mutator=mutate,
        )
        atheris.Fuzz()


def supervise(name, work, seconds, inputs, is_guided):
    """Run one target in a new process and print its line. Returns whether it found nothing."""
    for part in ("corpus", "findings"):
        (work / name / part).mkdir(parents=True, exist_ok=True)
    command = [sys.executable, __file__, name, "--work", work, "--seconds", str(seconds), "--in-process"]
    command += ["--inputs", str(inputs)]
    if not is_guided:
        command.append("--unguided")
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(command, cwd=scratch, capture_output=True, errors="replace")
    inputs = sum(map(int, re.findall(r"number_of_executed_units: (\d+)", done.stderr)))
    with (work / name / "inputs").open("a") as log:
        print(inputs, file=log)
    total = sum(map(int, (work / name / "inputs").read_text().split()))
    findings = sorted((work / name / "findings").iterdir())
    print(f"{name}: {inputs:,} inputs ({total:,} in all runs)", *findings, sep="\n  ", flush=True)
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
    return not findings and not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help="functions in targets*.py; default: all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--inputs", type=int, default=0, help="stop after this many, rather than by time")
    parser.add_argument(
        "--unguided", action="store_true", help="only mutate the corpus so far; several times as quick"
    )
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "tfless-fuzz"))
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one finding again")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.in_process:
        fuzz(args.names[0], args.work / args.names[0], args.seconds, args.inputs, not args.unguided)
    targets = all_targets()
    if args.replay:
        finding = args.replay.resolve()
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            return targets[finding.parent.parent.name](finding.read_bytes())
    if unknown := set(args.names) - targets.keys():
        parser.error(f"no target {', '.join(unknown)}; choose from {', '.join(targets)}")
    clean = [
        supervise(name, args.work.resolve(), args.seconds, args.inputs, not args.unguided)
        for name in args.names or targets
    ]
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
