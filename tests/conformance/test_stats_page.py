"""The stats page, used in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import tfless

from builders import CHECKPOINTS

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")

# The page allows no script but its own, so a page around it does the typing and clicking.
DRIVER = """<iframe src="page.html" width="1280" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = document.querySelector("iframe").contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const visible = () =>
    all("td:first-child").filter((it) => it.checkVisibility()).map((it) => it.textContent);
  const type = (text) => {
    Object.assign(page.querySelector("input"), { value: text }).dispatchEvent(new Event("input"));
    return visible();
  };
  const sort = (column) => {
    all("th button").filter((it) => it.textContent == column).forEach((it) => it.click());
    return visible();
  };
  document.querySelector("pre").textContent = JSON.stringify(STEPS);
};
</script>"""


def use_page(source, folder, cli, steps):
    assert cli("stats", source, "--html", folder / "page.html").status != 2
    (folder / "driver.html").write_text(DRIVER.replace("STEPS", f"[{', '.join(steps)}]"), "utf-8")
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    )
    flags += " disable-component-update allow-file-access-from-files"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    done = subprocess.run(
        [*command, (folder / "driver.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    return json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", done.stdout)[1]))


def test_nans_come_first_and_rows_sort_and_filter(tmp_path, cli):
    weights = {"w10": [1, 2], "w9": [-5, 30], "<img src=x>": [3, 3], "bad": [0, 4, np.nan]}
    tensors = {name: np.float32(values) for name, values in weights.items()}
    tfless.save(tmp_path / "model", tensors | {"w9/Adam": np.float32([0, 1])})
    steps = ["visible()", 'sort("max")', 'sort("max")', 'sort("tensor")', 'type("ADAM")', 'type("")']
    steps += ['all("h2").map((it) => it.textContent)', 'all("svg").length', 'all("img").length']
    assert use_page(tmp_path / "model", tmp_path, cli, steps) == [
        ["bad", "<img src=x>", "bad", "w9", "w10"],
        ["bad", "w9", "bad", "<img src=x>", "w10"],
        ["bad", "w10", "<img src=x>", "bad", "w9"],
        ["bad", "<img src=x>", "bad", "w9", "w10"],
        ["w9/Adam"],
        ["bad", "<img src=x>", "bad", "w9", "w10"],
        ["NaNs and infinities", "Weights", "Optimizer state"],
        5,
        0,
    ]


def test_weights_go_by_their_variable_names(tmp_path, cli):
    (shown,) = use_page(CHECKPOINTS / "keras", tmp_path, cli, ["visible()"])
    with tfless.open(CHECKPOINTS / "keras") as file:
        variables = [
            label.variable for key, label in file.labels().items() if file.info(key).role == "weight"
        ]
    assert variables and sorted(shown) == sorted(variables)


def test_the_nan_column_fits_a_laptop_screen(tmp_path, cli):
    name = "module_0000.jit_convert_element_type.snapshot.-501283990.pb/arg0"
    tfless.save(tmp_path / "model", {name: np.linspace(-1e-5, 3e-5, 36864, dtype="f").reshape(3, 3, 64, 64)})
    overflow = "page.documentElement.scrollWidth - page.documentElement.clientWidth"
    assert use_page(tmp_path / "model", tmp_path, cli, [overflow]) == [0]
