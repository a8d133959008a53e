"""What `tf.saved_model.load` needs in order to rebuild a TF2 model's Python objects."""

from __future__ import annotations

from tfless.graph.model import Model
from tfless.graph.release.problems import Findings, Problem
from tfless.graph.signatures import walk

FIRST_TO_LOAD_OBJECTS = "1.14"
FIRST_WITH_KERAS_3 = "2.16"
LAZY_KERAS = "2.6"

_REGISTERED_TYPE, _EXTENSION_TYPE = 12, 13  # TypeSpecProto.TypeSpecClass
_TYPE_SPEC_SINCE = dict.fromkeys(range(1, 9), "1.15") | {9: "2.1", 10: "2.3"}
_TYPE_SPEC_SINCE |= {_REGISTERED_TYPE: "2.5", _EXTENSION_TYPE: "2.6"}
# The packages behind the prefixes of well-known TypeSpec names.
_PACKAGES = {"tfp": "tensorflow_probability", "tfgnn": "tensorflow_gnn"}


def check_objects(model: Model, found: Findings) -> None:
    message = f"a TF2 SavedModel needs tf.saved_model.load, which came in {FIRST_TO_LOAD_OBJECTS}."
    found.rule_out(Problem("version", message), found.before(FIRST_TO_LOAD_OBJECTS))
    objects = model.meta_graph.object_graph_def
    if any(saved.user_object.identifier == "optimizer" and saved.slot_variables for saved in objects.nodes):
        message = (
            "the model holds the slot variables of a Keras 2 optimizer, which Keras 3 cannot rebuild "
            "(\"'_UserObject' object has no attribute 'add_slot'\"). Run `pip install tf_keras`, or save the "
            "model without its optimizer."
        )
        found.add(Problem("keras-optimizer", message, needs="tf_keras"), found.since(FIRST_WITH_KERAS_3))
        message = (
            "the model holds the slot variables of a Keras 2 optimizer, and this release does not import "
            "Keras by itself. Run `import keras.optimizers` before loading."
        )
        found.add(Problem("keras-optimizer", message, needs="`import keras.optimizers`"), [LAZY_KERAS])
    type_specs = {
        (value.type_spec_value.type_spec_class, value.type_spec_value.type_spec_class_name)
        for function in objects.concrete_functions.values()
        for signature in (function.canonicalized_input_signature, function.output_signature)
        for value in walk(signature)
    }
    for kind, name in sorted(type_specs):
        if since := _TYPE_SPEC_SINCE.get(kind):
            message = f"a function uses the type {name!r}, of a kind that came in {since}."
            found.add(Problem("type-spec", message), found.before(since))
        # An unknown extension type loads as an anonymous one; this kind must be registered.
        if since and kind == _REGISTERED_TYPE and not name.startswith("tf."):
            package = _PACKAGES.get(name.partition(".")[0], f"the package that defines {name}")
            message = (
                f"a function uses the TypeSpec {name!r}, which is not part of TensorFlow. Before loading, "
                f"import {package} so that it registers the type."
            )
            found.add(Problem("type-spec", message, needs=package), found.since(since))
