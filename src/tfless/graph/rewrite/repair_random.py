"""The rule for stateless random ops, which Keras's augmentation layers use.

From 2.5 on, a seed first becomes a key and a counter, which a V2 op takes. The first version of each op takes
the seed, and derives the same two from it.
"""

from __future__ import annotations

from tfless import dtypes
from tfless.graph.references import control_inputs, data_inputs, node_of, set_inputs
from tfless.graph.rewrite.repair_target import Target
from tfless.graph.rewrite.scalars import scalar_of
from tfless.proto.schema import Message

KEY_OP = "StatelessRandomGetKeyCounter"
KEYED_OPS = (
    "StatelessRandomUniformV2",
    "StatelessRandomUniformIntV2",
    "StatelessRandomNormalV2",
    "StatelessTruncatedNormalV2",
)
_NEWER_DTYPES = ("uint32", "uint64")
_PHILOX, _AUTOMATIC = 1, 3  # Outside XLA, the automatic choice is Philox.


def can_use_seed(target: Target) -> bool:
    """Whether nothing has the key and counter but ops that draw from Philox with both."""
    maker = _key_maker(target)
    if maker is None or len(data_inputs(maker)) != 1 or target.body.results(maker.name):
        return False
    if maker.name in target.body.dead:  # A later rule removes it.
        return False
    return all(_draws_with(target, user, maker) for user in target.body.users(maker.name))


def use_seed(target: Target) -> None:
    """All the users of the key change together, whichever node the problem was found at."""
    maker, body = _key_maker(target), target.body
    assert maker is not None
    (seed,) = data_inputs(maker)
    seed_type = body.attrs(maker)["Tseed"].type  # Both types have defaults.
    for user in body.users(maker.name):
        shape_type = body.attrs(user)["Tshape"].type
        shape, _key, _counter, _algorithm, *others = user.input
        set_inputs(user, [shape, seed, *others, *control_inputs(maker)])
        user.op = user.op.removesuffix("V2")
        user.attr.pop("Tshape", None)
        user.attr["T"].type = shape_type
        user.attr["Tseed"].type = seed_type
    maker.op = "NoOp"
    maker.ClearField("attr")
    set_inputs(maker, control_inputs(maker))


def _key_maker(target: Target) -> Message | None:
    if target.node.op == KEY_OP:
        return target.node
    source = target.body.source(target.inputs[1]) if len(target.inputs) > 1 else None
    return source if source is not None and source.op == KEY_OP else None


def _draws_with(target: Target, user: Message, maker: Message) -> bool:
    inputs = data_inputs(user)
    if user.op not in KEYED_OPS or len(inputs) < 4:
        return False
    dtype = dtypes.BY_ENUM.get(user.attr["dtype"].type) if "dtype" in user.attr else None
    if dtype is not None and dtype.name in _NEWER_DTYPES:
        return False
    taken = [target.body.position(name) if node_of(name) == maker.name else None for name in inputs]
    if taken != [None, 0, 1, *[None] * (len(inputs) - 3)]:
        return False
    return scalar_of(target.body.source(inputs[3])) in (_PHILOX, _AUTOMATIC)
