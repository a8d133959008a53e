"""What the judges share."""

import traceback

import numpy as np


def error_against(folder, name, run):
    """The largest difference from TensorFlow's output, in units of the larger of 1 and that output."""
    with np.load(folder / f"{name}.npz") as recorded:
        expected, actual = recorded["y"], np.asarray(run(recorded["x"]))
    assert actual.shape == expected.shape and expected.std() > 0.01, (actual.shape, expected.std())
    return float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))


def refusal(work):
    """The text of the error that `work` must raise."""
    import tfless  # Which TensorFlow 1's Python is too old for.

    try:
        work()
    except tfless.Error as error:
        return str(error)
    raise AssertionError("it was not refused")


def outcomes(checks):
    """Each check's result, or its traceback. One process answers for all, as importing takes seconds."""
    results = {}
    for name, check in checks.items():
        try:
            results[name] = check()
        except Exception:
            results[name] = traceback.format_exc()
    return results
