"""The conditions and edits of the rules that mend one node."""

from __future__ import annotations

from tfless import dtypes, ops
from tfless.graph.references import control_inputs, data_inputs, output_index, set_inputs
from tfless.graph.release.definitions import NO_EFFECT, TRAINING_ONLY, written_default
from tfless.graph.release.lookup import Shape
from tfless.graph.rewrite.repair_target import Target

_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_WITHOUT_WRITING = {"AssignSub": "Sub", "AssignAdd": "Add", "Assign": "Identity"}
# The scopes in which TensorFlow's own layers update a moving average.
_AVERAGING_SCOPES = ("AssignMovingAvg", "ExponentialMovingAverage")


def clear_device(target: Target) -> None:
    target.node.device = ""


def delete_attr(target: Target) -> None:
    if target.problem.attr in target.node.attr:
        del target.node.attr[target.problem.attr]


def is_only_a_label(target: Target) -> bool:
    attr = str(target.problem.attr)
    return target.problem.op in NO_EFFECT.get(attr, ()) and attr != "validate_shape"


def marks_a_gradient(target: Target) -> bool:
    return target.problem.op in TRAINING_ONLY.get(str(target.problem.attr), ())


def is_not_served_in_training(target: Target) -> bool:
    """In training, old batch norms refuse to be given the averages that `exponential_avg_factor` updates."""
    function = target.body.function
    is_served = function is not None and function.signature.name in target.bodies.served
    return not (is_served and target.attr("is_training").b and target.model.has_objects)


def has_written_default(target: Target) -> bool:
    attr = str(target.problem.attr)
    return attr not in target.node.attr and written_default(target.model, target.node.op, attr) is not None


def write_default(target: Target) -> None:
    attr = str(target.problem.attr)
    target.node.attr[attr].CopyFrom(written_default(target.model, target.node.op, attr))


def make_no_op(target: Target) -> None:
    target.retype("NoOp")
    set_inputs(target.node, control_inputs(target.node))


def lacks_sixth_output_user(target: Target) -> bool:
    positions = map(target.body.position, target.body.uses(target.node.name))
    return all(position is not None and position < 5 for position in positions)


def use_batch_norm_v2(target: Target) -> None:
    target.retype("FusedBatchNormV2")
    if "_output_shapes" in target.node.attr:
        del target.node.attr["_output_shapes"].list.shape[5:]


def has_one_dtype(target: Target) -> bool:
    return bool(target.attr("Ta").type == target.attr("Tb").type == target.attr("Tout").type)


def use_batch_mat_mul_v2(target: Target) -> None:
    dtype = target.attr("Tout").type
    target.retype("BatchMatMulV2")
    target.node.attr["T"].type = dtype


def has_equal_batches(target: Target) -> bool:
    shapes = target.input_shapes()
    batches = [None if shape is None else shape[:-2] for shape in shapes]
    return len(shapes) == 2 and _are_known_equal(batches)


def selects_without_broadcasting(target: Target) -> bool:
    """`Select` reads a vector condition as a choice of rows, so with one it would be silently wrong."""
    shapes = target.input_shapes()
    if len(shapes) != 3:
        return False
    condition, *choices = shapes
    return _are_known_equal(choices if condition == () else shapes)


def _are_known_equal(shapes: list[Shape | None]) -> bool:
    first = shapes[0]
    return first is not None and None not in first and all(shape == first for shape in shapes)


def is_plain_2d_convolution(target: Target) -> bool:
    return (
        len(target.attr("strides").list.i) == 4
        and target.attr("batch_dims").i == 1
        and target.attr("groups").i == 1
    )


def use_conv_2d(target: Target) -> None:
    is_channels_first = target.attr("data_format").s == b"CHANNELS_FIRST"
    dilations = list(target.attr("dilations").list.i) or [1, 1, 1, 1]
    target.retype("Conv2D")
    target.node.attr["data_format"].s = b"NCHW" if is_channels_first else b"NHWC"
    target.node.attr["dilations"].list.i[:] = dilations


def sets_an_item(target: Target) -> bool:
    return len(target.inputs) == 3


def grow_list_first(target: Target) -> None:
    node, builder = target.node, target.body.builder
    items, index = ops.TensorRef(node.input[0], "variant"), ops.TensorRef(node.input[1], "int32")
    after = target.body.same_loop_as(node.input[1])
    length = builder.add("TensorListLength", items, name=f"{node.name}/length")
    needed = builder.add("Add", index, 1, name=f"{node.name}/needed", after=after)
    size = builder.add("Maximum", length, needed, name=f"{node.name}/size")
    node.input[0] = builder.add("TensorListResize", items, size, name=f"{node.name}/grown").name
    delete_attr(target)


def has_known_dtype(target: Target) -> bool:
    return target.attr("dtype").type in dtypes.BY_ENUM


def read_before_gathering(target: Target) -> None:
    node, dtype = target.node, target.attr("dtype").type
    handle = ops.TensorRef(node.input[0], "resource")
    # It waits for what the gather did, so that it sees the same writes.
    after = control_inputs(node)
    value = target.body.builder.add(
        "ReadVariableOp", handle, dtype=dtype, name=f"{node.name}/read", after=after
    )
    node.input[0] = value.name
    target.retype("GatherNd")
    node.attr["Tparams"].type = dtype


def can_transpose_batch_norm(target: Target) -> bool:
    """A signature that gives one of the statistics names a node that is about to have only one output."""
    named = [] if target.body.function is not None else target.body.results(target.node.name)
    is_whole = len(target.inputs) == 5 and target.attr("T").type in dtypes.BY_ENUM
    return is_whole and not any(map(output_index, named))


def transpose_batch_norm(target: Target) -> None:
    """The node becomes the last Transpose, so that whatever asks for it by name gets the same values."""
    node, body, builder = target.node, target.body, target.body.builder
    name, after = node.name, body.same_loop_as(node.input[0])
    image = ops.TensorRef(node.input[0], target.attr("T").type)
    transposed = builder.add("Transpose", image, _TO_CHANNELS_LAST, name=f"{name}/to_nhwc", after=after)
    back = builder.constant(_TO_CHANNELS_FIRST, "int32", name=f"{name}/to_nchw")
    builder.nodes[-1].input.extend(f"^{source}" for source in after)
    moved = builder.names.take(f"{name}/nhwc")
    body.redirect(name, lambda old: old if body.position(old) == 0 else moved + old.removeprefix(name))

    norm = builder.nodes.add()
    norm.CopyFrom(node)
    norm.name = moved
    norm.input[0] = transposed.name
    norm.attr["data_format"].s = b"NHWC"
    target.retype("Transpose")
    node.input[:] = [moved if body.function is None else f"{moved}:y:0", back.name]
    if "_output_shapes" in node.attr:
        del node.attr["_output_shapes"].list.shape[1:]
        del norm.attr["_output_shapes"]


def is_frozen_average_update(target: Target) -> bool:
    """Any other write, such as a counter's, may be what the outputs depend on."""
    if not has_frozen_variable(target) or len(target.inputs) != 2:
        return False
    if any(scope in target.node.name for scope in _AVERAGING_SCOPES):
        return True
    value = target.body.source(target.inputs[1])
    if value is None:
        return False
    operands = {getattr(target.body.source(reference), "op", None) for reference in data_inputs(value)}
    if target.node.op == "AssignSub":  # mean -= (mean - batch_mean) * rate
        return value.op == "Mul" and "Sub" in operands
    # mean = mean * decay + batch_mean * (1 - decay)
    return target.node.op == "Assign" and value.op in ("Add", "AddV2") and operands == {"Mul"}


def has_frozen_variable(target: Target) -> bool:
    """Whether the node's first input is a constant, perhaps by way of a condition."""
    source = target.node
    for _ in range(len(target.body.nodes)):
        found = target.body.source(source.input[0]) if source.input else None
        if found is None or found.op not in ("Switch", "RefSwitch"):
            return found is not None and found.op == "Const" and target.body.function is None
        source = found
    return False


def stop_writing(target: Target) -> None:
    """The node gives the value that it would have stored."""
    node = target.node
    if node.op == "Assign":
        set_inputs(node, node.input[1:])
    target.retype(_WITHOUT_WRITING[node.op])
