"""Install the wheel, the sdist and the git repository, and run the main job with each outside the checkout.

    python scripts/check_packages.py [PYTHON]

The wheel is also tried with the oldest dependencies that pyproject.toml allows, if PYTHON is the oldest
supported one; those releases have no wheels for newer Pythons. Needs the `dev` extra.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MAX_INSTALLED_MB = 100
JOB = [
    "ls tiny-gpt",
    "verify tiny-gpt",
    "convert tiny-gpt out.safetensors --drop-optimizer --cast bfloat16 --force",
    "stats out.safetensors",
    "check model",
    "op Conv2D",
    "stats framed.pb",
    "completion bash",
]


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def try_install(label, python, requirements, scratch):
    environment = scratch / "environment"
    run(python, "-m", "venv", "--clear", "--without-pip", environment)
    inner = environment / ("Scripts" if sys.platform == "win32" else "bin")
    run(sys.executable, "-m", "pip", "--python", environment, "install", "--quiet", *requirements)
    for command in JOB:
        run(inner / "tfless", *command.split(), cwd=scratch)
    files = (path for path in environment.rglob("*") if path.is_file() and not path.is_symlink())
    size = sum(path.stat().st_size for path in files) / 1e6
    print(f"{label}: {run(inner / 'tfless', '--version')} works; {size:.0f} MB installed", flush=True)
    return size


def main(python=sys.executable):
    version = run(python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        shutil.copytree(ROOT / "examples/tiny-gpt", scratch / "tiny-gpt")
        shutil.copytree(ROOT / "tests/data/checkpoints/model", scratch / "model")
        shutil.copy(ROOT / "tests/data/xla/framed.pb", scratch)
        run(sys.executable, "-m", "build", "--outdir", scratch, ROOT)
        (wheel,), (sdist,) = scratch.glob("*-py3-none-any.whl"), scratch.glob("*.tar.gz")
        for label, source in (("wheel", wheel), ("sdist", sdist), ("git", f"git+{ROOT.as_uri()}")):
            if try_install(f"Python {version}, {label}", python, [source], scratch) >= MAX_INSTALLED_MB:
                sys.exit(f"The installation should stay under {MAX_INSTALLED_MB} MB.")
        if PROJECT["requires-python"] == f">={version}":
            oldest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
            try_install(f"Python {version}, {' '.join(oldest)}", python, [wheel, *oldest], scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
