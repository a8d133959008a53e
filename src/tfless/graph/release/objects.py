"""What `tf.saved_model.load` needs in order to rebuild a TF2 model's Python objects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tfless.graph.model import Model
from tfless.graph.release.loaders import FIRST_TO_LOAD_OBJECTS
from tfless.graph.release.problems import PYTHON, WRONG_RESULTS, Findings, Problem, before, since
from tfless.graph.signatures import walk
from tfless.proto.schema import Message

FIRST_WITH_KERAS_3 = "2.16"
LAZY_KERAS = "2.6"
FIRST_TO_RESTORE_TABLES = "2.3"
FIRST_WITH_CAPTURED_TENSORS = "2.6"
# These pass a Python string to a table's save function, and convert it only for an input signature.
NEED_TYPED_SAVE_FUNCTIONS = ("2.11", "2.12")
ARRAYS = ("numpy_value", "tensor_value")

_KERAS_OPTIMIZERS = ("optimizer", "tf_keras_optimizer")
_OWN_OPTIMIZER_SINCE = {"tf_deprecated_optimizer": "2.6"}
# For each kind of StructuredValue that the first loader lacks: what it is, and the first to decode it.
_VALUES = {
    "bounded_tensor_spec_value": ("a BoundedTensorSpec", "2.3"),
    "tensor_value": ("a tensor", "2.13"),
    "numpy_value": ("a NumPy array", "2.14"),
}
_REGISTERED_TYPE, _EXTENSION_TYPE = 12, 13  # TypeSpecProto.TypeSpecClass
_TYPE_SPEC_SINCE = dict.fromkeys(range(1, 9), "1.15") | {9: "2.1", 10: "2.3"}
_TYPE_SPEC_SINCE |= {_REGISTERED_TYPE: "2.5", _EXTENSION_TYPE: "2.6"}
# The packages behind the prefixes of well-known TypeSpec names.
_PACKAGES = {"tfp": "tensorflow_probability", "tfgnn": "tensorflow_gnn"}

# A problem, and the releases that have it. None is all that load objects.
_Fault = tuple[Problem, Iterable[str] | None]


def check_objects(model: Model, found: Findings) -> None:
    message = f"a TF2 SavedModel needs tf.saved_model.load, which came in {FIRST_TO_LOAD_OBJECTS}."
    found.add(Problem("version", message, loaders=(PYTHON,)), before(FIRST_TO_LOAD_OBJECTS))
    objects = model.meta_graph.object_graph_def
    faults = [*_optimizer_faults(objects), *_value_faults(objects), *_kind_faults(objects)]
    # One is enough to show that the file is damaged, and there may be thousands.
    if broken := next(_broken_references(model), None):
        message = f"{broken}. The program that last rewrote the file probably lost it."
        faults.append((Problem("object", message), None))
    able = since(FIRST_TO_LOAD_OBJECTS)
    for problem, releases in faults:
        affected = able if releases is None else [release for release in releases if release in able]
        found.add(problem._replace(loaders=(PYTHON,)), affected)


def function_specs(objects: Message) -> Iterator[Message]:
    """The Python signature of each saved function."""
    for saved in objects.nodes:
        kind = saved.WhichOneof("kind")
        if kind in ("function", "bare_concrete_function") and getattr(saved, kind).HasField("function_spec"):
            yield getattr(saved, kind).function_spec


def untyped_save_functions(objects: Message) -> list[Message]:
    """The FunctionSpecs of the save functions that take a checkpoint key, and do not say of what type."""
    numbers = {each.save_function for saved in objects.nodes for each in saved.saveable_objects.values()}
    specs = []
    for number in sorted(number for number in numbers if 0 <= number < len(objects.nodes)):
        function = objects.nodes[number].bare_concrete_function
        takes_key = list(function.argument_keywords) == ["checkpoint_key"]
        if takes_key and function.function_spec.input_signature.HasField("none_value"):
            specs.append(function.function_spec)
    return specs


def _optimizer_faults(objects: Message) -> Iterator[_Fault]:
    """The loader calls `add_slot` on the owner of each slot, so it must know the owner's class."""
    symptom = "(\"'_UserObject' object has no attribute 'add_slot'\")"
    for identifier in sorted(
        {saved.user_object.identifier for saved in objects.nodes if saved.slot_variables}
    ):
        if identifier in _KERAS_OPTIMIZERS:
            about = "the model holds the slot variables of a Keras 2 optimizer"
            message = f"{about}, which Keras 3 cannot rebuild {symptom}. `pip install tf_keras` cures that."
            yield Problem("keras-optimizer", message, needs="tf_keras"), since(FIRST_WITH_KERAS_3)
            message = (
                f"{about}, and this release does not import Keras by itself. Run `import keras.optimizers` "
                "before loading."
            )
            yield Problem("keras-optimizer", message, needs="`import keras.optimizers`"), [LAZY_KERAS]
        else:
            message = f"the model holds the slot variables of an optimizer that cannot be rebuilt {symptom}."
            first = _OWN_OPTIMIZER_SINCE.get(identifier)
            yield Problem("keras-optimizer", message), before(first) if first else None


def _value_faults(objects: Message) -> Iterator[_Fault]:
    """The loader decodes every function's parameters, arguments and results, whether or not it is called."""
    parameters, traced = [], []
    for spec in function_specs(objects):
        parameters.append(spec.fullargspec)
        traced.append(spec.input_signature)
    for function in objects.concrete_functions.values():
        traced += (function.canonicalized_input_signature, function.output_signature)

    type_specs = set()
    for is_parameter, roots in ((True, parameters), (False, traced)):
        kinds = set()
        distinct = {root.SerializeToString(): root for root in roots}  # Layers repeat theirs.
        for root in distinct.values():
            for value in walk(root):
                kind = value.WhichOneof("kind")
                kinds.add(kind)
                if kind == "type_spec_value":
                    stored = value.type_spec_value
                    type_specs.add((stored.type_spec_class, stored.type_spec_class_name))
        yield from _undecodable(kinds, is_parameter)
    for number, name in sorted(type_specs):
        yield from _type_spec_faults(number, name)


def _undecodable(kinds: set[str | None], is_parameter: bool) -> Iterator[_Fault]:
    if None in kinds:
        yield Problem("object", "a saved function's signature holds a value of no known kind."), None
    for kind, (what, first) in _VALUES.items():
        if kind in kinds and is_parameter and kind in ARRAYS:
            message = f"a saved function has {what} as a default argument, which needs {first}."
            yield Problem("default-argument", message), before(first)
        elif kind in kinds:
            message = f"a saved function takes or gives {what}, which needs {first}."
            yield Problem("type-spec", message), before(first)


def _type_spec_faults(number: int, name: str) -> Iterator[_Fault]:
    first = _TYPE_SPEC_SINCE.get(number)
    if first is None:
        message = (
            f"a function uses the type {name!r}, whose class number {number} no release knows. Some "
            "packages, such as TF-Agents, add theirs to the loader when they are imported."
        )
        yield Problem("type-spec", message, needs=f"the package that defines {name}"), None
        return
    message = f"a function uses the type {name!r}, of a kind that came in {first}."
    yield Problem("type-spec", message), before(first)
    # An unknown extension type loads as an anonymous one; this kind must be registered.
    if number == _REGISTERED_TYPE and not name.startswith("tf."):
        package = _PACKAGES.get(name.partition(".")[0], f"the package that defines {name}")
        message = (
            f"a function uses the TypeSpec {name!r}, which is not part of TensorFlow. Before loading, "
            f"import {package} so that it registers the type."
        )
        yield Problem("type-spec", message, needs=package), since(first)


def _kind_faults(objects: Message) -> Iterator[_Fault]:
    if any(saved.HasField("captured_tensor") for saved in objects.nodes):
        message = f"a saved custom gradient captures a tensor, which needs {FIRST_WITH_CAPTURED_TENSORS}."
        yield Problem("object", message, attr="captured_tensor"), before(FIRST_WITH_CAPTURED_TENSORS)
    if untyped_save_functions(objects):
        message = "the loader cannot call a mutable table's save function, which has no input signature."
        yield Problem("save-function", message), NEED_TYPED_SAVE_FUNCTIONS
    if _has_used_mutable_table(objects):
        message = (
            "a mutable table loads empty, with no error, so every lookup gives its default value. "
            f"Its contents are restored from {FIRST_TO_RESTORE_TABLES} on."
        )
        yield Problem("table", message, WRONG_RESULTS), before(FIRST_TO_RESTORE_TABLES)


def _has_used_mutable_table(objects: Message) -> bool:
    """Used, that is, by more than its own upkeep. Keras's lookup layers keep one only to count words."""
    tables: set[int] = set()
    upkeep: set[int] = set()
    for number, saved in enumerate(objects.nodes):
        if saved.HasField("resource") and saved.saveable_objects:
            tables.add(number)
            upkeep.update(child.node_id for child in saved.children)
            for saveable in saved.saveable_objects.values():
                upkeep.update((saveable.save_function, saveable.restore_function))
    if not tables:
        return False
    own = {name for number, saved in enumerate(objects.nodes) if number in upkeep for name in _traces(saved)}
    return any(
        name not in own and "adapt_step" not in name and not tables.isdisjoint(trace.bound_inputs)
        for name, trace in objects.concrete_functions.items()
    )


def _traces(saved: Message) -> list[str]:
    if saved.HasField("bare_concrete_function"):
        return [saved.bare_concrete_function.concrete_function_name]
    return list(saved.function.concrete_functions)


def _broken_references(model: Model) -> Iterator[str]:
    objects = model.meta_graph.object_graph_def
    top_level = {node.name for node in model.meta_graph.graph_def.node}
    traces = list(objects.concrete_functions)
    numbers = [number for name in traces for number in objects.concrete_functions[name].bound_inputs]
    for position, saved in enumerate(objects.nodes):
        kind = saved.WhichOneof("kind")
        traces += _traces(saved)
        numbers += [child.node_id for child in saved.children]
        for slot in saved.slot_variables:
            numbers += (slot.original_variable_node_id, slot.slot_variable_node_id)
        if kind is None:
            yield f"the saved object {position} has no kind"
        elif kind == "asset" and saved.asset.asset_file_def_index >= len(model.meta_graph.asset_file_def):
            yield f"the asset of the saved object {position} is not in the model"
        elif kind == "constant" and saved.constant.operation not in top_level:
            yield f"the saved constant {saved.constant.operation!r} is not in the graph"
    for name in sorted(set(traces).difference(model.functions)):
        yield f"the saved function {name!r} is not in the graph"
    if max(numbers, default=-1) >= len(objects.nodes):
        yield f"the saved object {max(numbers)} is referred to, but is not in the model"
