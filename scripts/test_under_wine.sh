#!/usr/bin/env bash
# Runs the tests on Windows Python, under Wine: scripts/test_under_wine.sh FOLDER [PYTEST ARGUMENT ...]
#
# FOLDER holds the Python and Wine's state, and is set up on first use. Needs micromamba, uv, and Debian's
# wine, wine64 and binutils-mingw-w64-x86-64. Wine has Windows's file names and sharing rules, but is not Windows.
set -euo pipefail
work=$(realpath -m "$1")
shift
cd "$(dirname "$0")/.."
python=$work/python
export WINEPREFIX=$work/wine WINEDEBUG=-all
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="  # NumPy needs the Python's own C runtime.
unset PYTHONPATH

if [ ! -e "$python/bcryptprimitives.dll" ]; then
  mkdir -p "$work"
  wine winecfg -v win10
  micromamba create --quiet --yes --prefix "$python" --platform win-64 --channel conda-forge python=3.11
  # Extensions written in Rust import this library, which Wine 8 lacks.
  printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$work/prng.def"
  x86_64-w64-mingw32-ld --shared -e 0 -o "$python/bcryptprimitives.dll" "$work/prng.def"
fi
uv pip install --quiet --python-platform windows --python-version 3.11 --target "$python/Lib/site-packages" \
  --reinstall-package tfless ".[keras,remote]" pytest hypothesis safetensors
# Python under Wine cannot start with a file as its output.
wine "$python/python.exe" -m pytest -p no:cacheprovider --ignore tests/conformance "$@" < /dev/null 2>&1 | cat
