import os
import subprocess
import sys

import numpy as np
import pytest

import tfless

from builders import CHECKPOINTS, bundle, copy_fixture, patch
from support import ROOT, run_python

GPT = ROOT / "examples/tiny-gpt"


def test_ls(cli):
    lines = [line.split() for line in cli("ls", GPT).out.splitlines()]
    assert ["model/wte", "float32", "[32,", "8]", "1.0", "kB"] in lines
    assert ["model/wte/Adam", "float32", "[32,", "8]", "1.0", "kB", "optimizer"] in lines
    listing = cli("ls", GPT, "--json").json
    assert listing["nbytes_by_role"] == {"weight": 2464, "optimizer": 4936, "ema": 2464, "bookkeeping": 8}
    assert {
        "name": "global_step",
        "dtype": "int64",
        "shape": [],
        "nbytes": 8,
        "role": "bookkeeping",
    } in listing["tensors"]


def test_ls_tree(cli):
    tree = cli("ls", "--tree", CHECKPOINTS / "keras").out
    assert "ATTRIBUTES" not in tree and "_trainable_variables" not in tree
    assert ["_kernel", "float32", "[3,", "4]", "48", "B", "net/hidden/kernel"] in map(
        str.split, tree.splitlines()
    )


@pytest.mark.parametrize(
    "path", [CHECKPOINTS / "v2-dtypes", CHECKPOINTS / "keras", CHECKPOINTS / "v1-dtypes"]
)
def test_ls_imports_nothing_slow(path):
    script = (
        "import sys; from tfless.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    )
    modules = run_python("-c", script, "ls", path).stderr.split()
    assert "tfless.cli.ls" in modules
    assert not {"numpy", "ml_dtypes", "tqdm", "fsspec", "tfless.ops", "tfless.xla"} & set(modules)


def test_show(cli, tmp_path):
    values = np.arange(3000 * 2000, dtype=np.int32).reshape(3000, 2000)
    tfless.save(tmp_path / "m", {"x": values, "z": [1j, np.nan], "s": [b"\xff\x1b"]})
    assert cli("show", tmp_path, "x").out == f"x  int32  [3000, 2000]\n{values}\n"
    assert (
        cli("show", tmp_path, "x", "--slice", "1:3, :2", "--json").json["values"] == values[1:3, :2].tolist()
    )
    assert cli("show", tmp_path, "x", "--slice=-1,-1").out.endswith("\n5999999\n")
    assert cli("show", tmp_path, "z", "--json").json["values"] == [[0, 1], ["nan", 0]]
    assert "\x1b" not in cli("show", tmp_path, "s").out
    assert [cli("show", tmp_path, "x", "--slice", index).status for index in ("a", "9999", "1,2,3")] == [
        2,
        2,
        2,
    ]
    assert cli("show", CHECKPOINTS / "objects", "net/layers/1", "--json").json["values"] == [6]


def test_exit_statuses(cli, tmp_path):
    model = copy_fixture("v2-partitioned", tmp_path)
    assert [cli(*args).status for args in (("verify", model), ("diff", model, model), ("stats", GPT))] == [
        0,
        0,
        0,
    ]
    assert cli("diff", model, GPT).status == 1
    patch(f"{model}.data-00000-of-00002", 5, 1)
    report = cli("verify", model, "--json")
    assert (report.status, report.json["ok"], report.json["problems"][0]["tensor"]) == (1, False, "rows")
    assert "1 of 7" in cli("verify", model).out
    assert [cli("show", model, "rows", *flags).status for flags in ([], ["--no-verify"])] == [2, 0]
    missing = cli("verify", tmp_path / "absent")
    assert (missing.status, missing.out) == (2, "") and missing.err.startswith("tfless: error:")


def test_convert_and_average(cli, tmp_path):
    out = tmp_path / "new/a.safetensors"
    edits = ["--drop-optimizer", "--use-ema", "--rename", "model/", "", "--cast", "bf16", "--exclude", "step"]
    plan = cli("convert", GPT, out, *edits, "--dry-run")
    assert "renamed to wte, values of model/wte/ExponentialMovingAverage, float32 to bfloat16" in plan.out
    assert os.listdir(tmp_path) == []
    assert cli("convert", GPT, out, *edits, "--json").json["names"] == list(tfless.open(out))
    assert [cli("convert", GPT, out, *flags).status for flags in ([], ["--force"])] == [2, 0]
    assert cli("average", GPT, out, "-o", tmp_path / "mean", "--max-shard-size", "4KiB").status == 0
    assert len(list(tmp_path.glob("mean.data-*"))) == 3
    assert cli("diff", GPT, tmp_path / "mean", "--json").json["same"]


def test_values_go_out_and_come_back(cli, tmp_path):
    tfless.save(tmp_path / "new.npz", {"scale": np.float32([8, 9])})
    args = ["--names", "variable", "--values-from", tmp_path / "new.npz"]
    assert cli("convert", CHECKPOINTS / "model", tmp_path / "out.npz", *args).status == 0
    assert np.load(tmp_path / "out.npz")["scale"].tolist() == [8, 9]


@pytest.mark.parametrize(
    "command",
    [
        ["ls"],
        ["ls", "--tree"],
        ["stats"],
        ["verify"],
        ["diff", GPT],
        ["inspect-checkpoint", "--all_tensors", "--file_name"],
    ],
)
def test_names_cannot_steer_the_terminal(cli, tmp_path, command):
    model = bundle(tmp_path / "m", {"a\x1b[2J\r\x9b\u202e\udce9": np.ones(2), "b\x07": np.ones(2)})
    if command == ["verify"]:
        patch(f"{model}.data-00000-of-00001", 0, 1)
    outcome = cli(*command, model)
    assert "\\x1b[2J" in outcome.out
    assert (outcome.out + outcome.err).replace("\n", "").isprintable()


def test_inspect_checkpoint(cli):
    outcome = cli(
        "inspect-checkpoint", f"--file_name={GPT}", "--tensor_name=global_step", "--count_exclude_pattern=/"
    )
    assert outcome.out.splitlines() == [
        "tensor: global_step (int64) []",
        "10",
        "# Excluding 24 tensors (2464 params) that match / when counting.",
        "# Total number of params: 3",
    ]
    assert cli("inspect-checkpoint", f"--file_name={GPT}", "--tensor_name=absent").status == 2


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_progress_bar_only_on_a_terminal():
    script = (
        "import time; from tfless.cli.output import progress_bar\nwith progress_bar('work') as progress:\n"
    )
    script += " for done in range(5): progress and progress(done, 5); time.sleep(0.11)"
    import fcntl
    import termios

    terminal, inner = os.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, np.uint16([24, 80, 0, 0]).tobytes())
    subprocess.run([sys.executable, "-c", script], stderr=inner, check=True)
    assert b"work:  80%" in os.read(terminal, 10_000)
    assert run_python("-c", script).stderr == ""


def test_ls_lists_a_folder_of_dumps_but_does_not_guess_a_checkpoint(cli):
    folder = ROOT / "tests/data/xla"
    listing = cli("ls", folder)
    assert listing.status == 0 and str(folder / "snapshot.pb") in listing.out.splitlines()
    assert cli("ls", folder, "--json").json["files"] == listing.out.splitlines()
    assert [cli("verify", folder).status, cli("ls", CHECKPOINTS).status] == [2, 2]
