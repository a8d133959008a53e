"""The table of what `repair` can mend. `check` reads it too, to say so of each problem."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tfless.graph.release.definitions import TRAINING_ONLY
from tfless.graph.release.kernels import BATCH_NORMS
from tfless.graph.release.problems import HARMLESS, IGNORED, Problem
from tfless.graph.rewrite import repair_case as case
from tfless.graph.rewrite import repair_model as whole
from tfless.graph.rewrite import repair_nodes as nodes
from tfless.graph.rewrite import repair_random as random
from tfless.graph.rewrite.repair_target import Target


def _always(target: Target) -> bool:
    return True


def _becomes(op: str) -> Callable[[Target], None]:
    return lambda target: target.retype(op)


class Rule(NamedTuple):
    """It is tried on a problem of one of `kinds`, and of one of `ops` and of `attr` if it has them.

    `change` may name the problem's {op} and {attr}. One that is not `exact` is exact for inference only.
    `since` is the first release that takes the result.
    """

    change: str
    kinds: tuple[str, ...]
    edit: Callable[[Target], None]
    condition: Callable[[Target], bool] = _always
    ops: tuple[str, ...] = ()
    attr: str | None = None
    exact: bool = True
    since: str = "1.12"

    def is_for(self, problem: Problem) -> bool:
        return (
            problem.kind in self.kinds
            and (not self.ops or problem.op in self.ops)
            and self.attr in (None, problem.attr)
        )


_ATTR, _OP = ("unknown-attr",), ("unknown-op",)
_OF_A_NODE = (
    *("unknown-op", "custom-op", "deprecated-op", "unknown-attr", "missing-attr", "attr-type"),
    *("attr-value", "dtype", "input", "wiring", "kernel", "branches"),
)

# Edits are made in this order: attributes first, since a rule that changes a node's op ends its turn.
RULES = (
    Rule("cleared the device", ("device",), nodes.clear_device),
    Rule("deleted a colocation with a node that is not there", ("wiring",), nodes.delete_attr, attr="_class"),
    Rule(
        "deleted the colocations of arguments",
        ("wiring",),
        whole.delete_argument_colocations,
        attr="arg_attr",
    ),
    Rule("deleted {op}'s {attr}, which held its default", ("default-attr",), nodes.delete_attr),
    Rule(
        "wrote out {op}'s default {attr}", ("missing-attr",), nodes.write_default, nodes.has_written_default
    ),
    Rule("deleted {op}'s {attr}", _ATTR, nodes.delete_attr, nodes.is_only_a_label),
    Rule(
        "deleted {op}'s {attr}, which marks a gradient",
        _ATTR,
        nodes.delete_attr,
        nodes.marks_a_gradient,
        exact=False,
    ),
    Rule(
        "deleted {op}'s {attr}, so assignments no longer check shapes",
        _ATTR,
        nodes.delete_attr,
        ops=("AssignVariableOp",),
        attr="validate_shape",
        exact=False,
    ),
    Rule(
        "deleted {op}'s {attr}, so batch norm can no longer be trained",
        _ATTR,
        nodes.delete_attr,
        nodes.is_not_served_in_training,
        ops=BATCH_NORMS,
        attr="exponential_avg_factor",
        exact=False,
    ),
    Rule(
        "resized the list before each {op} that may grow it",
        _ATTR,
        nodes.grow_list_first,
        nodes.sets_an_item,
        ops=("TensorListSetItem",),
        attr="resize_if_index_out_of_bounds",
        since="1.14",
    ),
    Rule("replaced {op} with NoOp", _OP, nodes.make_no_op, ops=("DisableCopyOnRead",)),
    Rule("replaced {op} with Case", _OP, _becomes("Case"), ops=("StatelessCase",), since="1.14"),
    Rule(
        "replaced {op} with If",
        ("branches", "unknown-op"),
        case.use_ifs,
        case.has_plain_branches,
        ops=("Case", "StatelessCase"),
    ),
    Rule("replaced {op} with Conv2D", _OP, nodes.use_conv_2d, nodes.is_plain_2d_convolution, ops=("Conv",)),
    Rule(
        "replaced {op} with BatchMatMulV2",
        _OP,
        nodes.use_batch_mat_mul_v2,
        nodes.has_one_dtype,
        ops=("BatchMatMulV3",),
        since="1.14",
    ),
    Rule(
        "replaced {op} with BatchMatMul",
        _OP,
        _becomes("BatchMatMul"),
        nodes.has_equal_batches,
        ops=("BatchMatMulV2",),
    ),
    Rule(
        "replaced {op} with Select",
        _OP,
        _becomes("Select"),
        nodes.selects_without_broadcasting,
        ops=("SelectV2",),
    ),
    Rule(
        "replaced {op} with FusedBatchNormV2",
        _OP,
        nodes.use_batch_norm_v2,
        nodes.lacks_sixth_output_user,
        ops=("FusedBatchNormV3",),
    ),
    Rule(
        "replaced {op} with a read and GatherNd",
        ("shape",),
        nodes.read_before_gathering,
        nodes.has_known_dtype,
    ),
    Rule(
        "ran {op} as NHWC, between two Transposes",
        ("kernel",),
        nodes.transpose_batch_norm,
        nodes.can_transpose_batch_norm,
        ops=BATCH_NORMS,
    ),
    Rule(
        "replaced a frozen variable's {op} with Switch",
        ("input",),
        _becomes("Switch"),
        nodes.has_frozen_variable,
        ops=("RefSwitch",),
    ),
    Rule(
        "made a frozen moving average's {op} store nothing",
        ("input",),
        nodes.stop_writing,
        nodes.is_frozen_average_update,
        ops=("AssignSub", "AssignAdd", "Assign"),
        exact=False,
    ),
    Rule("dropped the items of collections that name nothing", ("collection",), whole.drop_bad_items),
    Rule("gave the tables' save functions an input signature", ("save-function",), whole.type_save_functions),
    Rule(
        "stored arrays that are default arguments as lists",
        ("default-argument",),
        whole.list_defaults,
        whole.can_list_defaults,
    ),
    Rule(
        "removed the optimizer from the saved objects",
        ("keras-optimizer",),
        whole.drop_optimizers,
        whole.can_drop_optimizers,
        exact=False,
    ),
    Rule(
        "removed the custom gradients that capture tensors",
        ("object",),
        whole.drop_gradients,
        whole.can_drop_gradients,
        attr="captured_tensor",
        exact=False,
    ),
    Rule(
        "gave stateless random ops their seed, in place of a key and counter",
        _OP,
        random.use_seed,
        random.can_use_seed,
        ops=(random.KEY_OP, *random.KEYED_OPS),
        since="1.13",
    ),
    Rule("removed {op}, whose result nothing uses", _OP, whole.drop_dead_nodes, whole.is_dead),
    Rule(
        "removed the functions that nothing uses",
        _OF_A_NODE,
        whole.drop_unused_functions,
        whole.is_in_unused_function,
    ),
)


def needs_mending(problem: Problem) -> bool:
    """A release that ignores a gradient's mark does just what deleting it would."""
    if problem.effect == IGNORED:
        return problem.op not in TRAINING_ONLY.get(str(problem.attr), ())
    return problem.effect != HARMLESS


def rules_for(target: Target) -> list[Rule]:
    """Those whose condition holds there, best first."""
    if not needs_mending(target.problem):
        return []
    return [rule for rule in RULES if rule.is_for(target.problem) and rule.condition(target)]
