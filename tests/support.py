"""What several test modules share: paths, the command, and running a judge in its own interpreter."""

import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
SHARED = ROOT.parent / "shared"
CORPUS = SHARED / "corpus"

needs_shared = pytest.mark.skipif(not CORPUS.is_dir(), reason="the public test files are not in ../shared")


def judge_python(name):
    """The interpreter in $TFLESS_<name>_PYTHON, which has that judge: TF, TF213, JAX and so on."""
    variable = f"TFLESS_{name}_PYTHON"
    if variable not in os.environ:
        pytest.skip(f"set {variable} to the Python of an environment that has this judge")
    return os.environ[variable]


def ask_judge(name, script, given=None, env=None):
    """Run `script` in a judge's interpreter, where it may abort. It reads `given` and sets `answer`.

    Both travel as pickles between different Pythons and NumPys, so keep them to built-in types.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given").write_bytes(pickle.dumps(given, 4))
        Path(folder, "judge.py").write_text(
            "import pickle\ngiven = pickle.load(open('given', 'rb'))\nanswer = None\n"
            f"{textwrap.dedent(script)}\n"
            "with open('answer', 'wb') as file: pickle.dump(answer, file, 4)\n",
            encoding="utf-8",
        )
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [judge_python(name), "judge.py"],
            cwd=folder,
            env=os.environ | quiet | (env or {}),
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
        return pickle.loads(Path(folder, "answer").read_bytes())


def run_python(*args, **options):
    """Run this interpreter as a new process and capture its text output."""
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, encoding="utf-8", **options)
