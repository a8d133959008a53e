"""SavedModels whose Keras layers are not on record must not pass for ones whose layers are."""

import pytest

from support import ask_judge

SCRIPT = """
import os, keras, tensorflow as tf, tf_keras, tfless
def build(library, *names):
    return library.Sequential([library.Input((4,)), *[library.layers.Dense(4, name=it) for it in names]])
def refusal(*arguments, **options):
    try:
        tfless.convert(*arguments, **options)
    except tfless.Error as error:
        return str(error)
answer = {}
for library in (keras, tf_keras):
    build(library, "a", "b").export(library.__name__)
    for suffix in (".h5", ".weights.h5"):
        answer[library.__name__ + suffix] = refusal(library.__name__, "new" + suffix)
for name, old in {"fewer": ("stem", "a", "b"), "more": ("b",)}.items():
    build(tf_keras, *old).save(name)
    model = build(tf_keras, "a", "b")
    tf.saved_model.save(model, name)
    text = refusal(name, "new.npz", names="variable")
    os.remove(f"{name}/keras_metadata.pb")
    named = tfless.edit(name, names="variable")
    answer[name] = text, [(named[it.name[:-2]] == it.numpy()).all() for it in model.weights]
"""


@pytest.fixture(scope="module")
def outcomes():
    return ask_judge("TF", SCRIPT, None)


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.parametrize("suffix", [".h5", ".weights.h5"])
def test_an_export_has_no_layers_to_write(outcomes, library, suffix):
    assert "records no Keras layers" in outcomes[library + suffix]


@pytest.mark.parametrize("layers", ["fewer", "more"])
def test_metadata_from_an_earlier_save_is_refused_until_it_is_deleted(outcomes, layers):
    refusal, are_equal = outcomes[layers]
    assert "keras_metadata.pb" in refusal and "delete it" in refusal
    assert are_equal == [True] * 4
