"""Install TensorFlow releases from PyPI, one at a time, and save the ops that each registers on import.

    python scripts/collect_op_lists.py FOLDER [RELEASE ...]

Writes FOLDER/VERSION.pb (an OpList) and VERSION.json for `build_op_registry.py`, and skips releases that
are there already. Needs x86-64 Linux, `uv`, and python3.6, python3.7, python3.8 and python3.10 on PATH.
To add a release, add a line to WHEELS.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

# What today's index resolves for these releases no longer imports, so their dependencies are spelled out.
PINNED = (
    "--no-deps numpy==1.16.6 protobuf==3.11.3 absl-py==0.9.0 six==1.15.0 gast==0.2.2 astor==0.8.1 "
    "termcolor==1.1.0 wrapt==1.12.1 google-pasta==0.2.0 keras-applications==1.0.8 "
    "keras-preprocessing==1.1.2 opt-einsum==3.2.1"
)
OLD_PROTOBUF = "protobuf<3.21 numpy<1.24 setuptools"
OLD_NUMPY = "numpy<2 setuptools"

# The last patch of each minor release: version, package, Python, other requirements.
WHEELS = [
    ("1.12.3", "tensorflow", "3.6", PINNED),
    ("1.13.2", "tensorflow", "3.6", PINNED),
    ("1.14.0", "tensorflow", "3.6", PINNED),
    ("1.15.5", "tensorflow", "3.7", PINNED),
    ("2.0.4", "tensorflow", "3.7", PINNED),
    ("2.1.4", "tensorflow-cpu", "3.7", PINNED),
    *[
        (v, "tensorflow-cpu", "3.8", OLD_PROTOBUF)
        for v in ("2.2.3", "2.3.4", "2.4.4", "2.5.3", "2.6.5", "2.7.4")
    ],
    *[(v, "tensorflow-cpu", "3.10", OLD_PROTOBUF) for v in ("2.8.4", "2.9.3", "2.10.1", "2.11.1")],
    *[(v, "tensorflow-cpu", "3.10", OLD_NUMPY) for v in ("2.12.1", "2.13.1", "2.14.1", "2.15.1", "2.16.2")],
    *[
        (v, "tensorflow-cpu", "3.10", "")
        for v in ("2.17.1", "2.18.1", "2.19.1", "2.20.0", "2.21.0", "2.22.1")
    ],
]

# Runs in the release's own interpreter.
DUMP = """
import json, sys
import tensorflow as tf
from tensorflow.python.framework import versions
try:
    from tensorflow.python.client import pywrap_tf_session as c_api
except ImportError:
    from tensorflow.python import pywrap_tensorflow as c_api
with open(sys.argv[1] + ".pb", "wb") as file:
    file.write(c_api.TF_GetBuffer(c_api.TF_GetAllOpList()))
with open(sys.argv[1] + ".json", "w") as file:
    json.dump({"version": tf.__version__, "graph_def_version": versions.GRAPH_DEF_VERSION}, file)
"""


def collect(folder, version, package, python, requirements):
    wanted = [f"{package}=={version}", *requirements.split()]
    with tempfile.TemporaryDirectory() as venv:
        interpreter = f"{venv}/bin/python"
        if python in ("3.6", "3.7"):  # too old for uv
            create = [f"python{python}", "-m", "venv", venv]
            install = [interpreter, "-m", "pip", "install", "-q", "--no-cache-dir", "--no-compile", *wanted]
        else:
            create = ["uv", "venv", "-q", "--no-project", "--python", f"python{python}", venv]
            install = ["uv", "pip", "install", "-q", "--no-cache", "--python", interpreter, *wanted]
        quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}
        for command in (create, install, [interpreter, "-B", "-c", DUMP, folder / version]):
            subprocess.run(command, check=True, env=quiet, cwd=venv)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("releases", nargs="*", metavar="RELEASE", help="such as 2.13; default: all")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for version, *recipe in WHEELS:
        chosen = not args.releases or version.rpartition(".")[0] in args.releases
        if chosen and not (args.folder / f"{version}.json").exists():
            print("collecting", version, flush=True)
            collect(args.folder.resolve(), version, *recipe)
