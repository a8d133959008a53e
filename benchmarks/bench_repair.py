"""`tfless repair` of ResNet50 for TensorFlow 2.4, as a whole process, beside checking and copying it."""

import shutil
import subprocess
import sys

from harness import QUIET, TFLESS, Row, process

MAKE = {
    "Keras 3": "import keras; keras.applications.ResNet50(weights=None).export(sys.argv[1])",
    "Keras 2": "import tf_keras; tf_keras.applications.ResNet50(weights=None).save(sys.argv[1])",
}


def compare(title, model, copy):
    def clear():
        shutil.rmtree(copy, ignore_errors=True)

    checking, _ = process([TFLESS, "check", model, "--tf", "2.4"], statuses=(1,))
    copying, _ = process(["cp", "-r", model, copy], before=clear)
    ours, peak = process([TFLESS, "repair", model, copy, "--tf", "2.4"], before=clear)
    note = f"check {checking:.2f} s, copy {copying:.2f} s; {peak:.0f} MB"
    return Row(
        f"`repair`, ResNet50 from {title}", ours, "`check`, then `cp -r`", checking + copying, 0.5, note
    )


def run(scratch):
    for title, program in MAKE.items():
        model = scratch / title
        command = [sys.executable, "-c", f"import sys; {program}", model]
        subprocess.run(command, env=QUIET, check=True, capture_output=True)
        yield compare(title, model, scratch / "copy")
