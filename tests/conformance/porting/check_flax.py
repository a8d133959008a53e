"""In the JAX judge. A check gives its difference from TensorFlow's output, or None if it only asserts."""

from functools import partial

import jax
import numpy as np
from checking import error_against, outcomes, refusal
from flax import nnx
from layer_cases import variants

import tfless

jax.config.update("jax_disable_most_optimizations", True)
KEY = jax.random.key(0)


def with_state_bias(cell):
    cell.dense_h = nnx.Linear(cell.hidden_features, 3 * cell.hidden_features, rngs=nnx.Rngs(0))
    return cell


def build(expression, sizes):
    """With shapes for parameters: JAX would take a second to compile each random initializer."""
    names = vars(nnx) | sizes | {"with_state_bias": with_state_bias}
    model = nnx.eval_shape(lambda: eval(expression, names | {"rngs": nnx.Rngs(0)}))
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.RngState):
            node.set_value(KEY if isinstance(node, nnx.RngKey) else np.uint32(0))
    model.eval()
    return model


def compare(folder, name, model):
    return error_against(folder, name, partial(nnx.jit(lambda model, x: model(x)), model))


def layer(folder, name, case, sizes):
    model, source = build(case.flax, sizes), folder / f"{name}.keras"
    by_order = name.startswith(("stacked", "bidirectional"))
    tfless.port(source, model, by_order=by_order)
    with tfless.port_back(model, source, by_order=by_order) as view:
        assert tfless.diff(source, view).same
    if not name.startswith(("stacked", "bidirectional", "separable", "LSTM", "transpose2d", "batch_norm_no")):
        state = {
            ".".join(path): it.get_value()
            for path, it in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
        }
        for key, value in tfless.load(tfless.edit(source, layout="flax")).items():
            np.testing.assert_array_equal(value, state[key.partition(".")[2]], strict=True)
    return compare(folder, name, model)


def gru_needs_its_bias(folder):
    sizes = next(sizes for name, _, sizes in variants("flax") if name == "GRU-oblong")
    cell = build("GRUCell(i, o, rngs=rngs)", sizes)
    assert "cell.dense_h = nnx.Linear(" in refusal(lambda: tfless.port(folder / "GRU-oblong.keras", cell))
    assert isinstance(cell.dense_i.kernel.get_value(), jax.ShapeDtypeStruct)


def keras_2_hard_sigmoid(folder):
    """Flax's function of that name is Keras 3's, which has another slope."""
    cell = "RNN(OptimizedLSTMCell(4, 4, gate_fn={}, rngs=rngs))"
    text = refusal(lambda: tfless.port(folder / "hard.h5", build(cell.format("hard_sigmoid"), {})))
    advised = text.partition("Write gate_fn=")[2].partition(".\n")[0]
    model = build(cell.format(advised), {"nnx": nnx})
    tfless.port(folder / "hard.h5", model)
    return compare(folder, "hard", model)


def heads(folder):
    count = next(sizes["i"] for name, _, sizes in variants("flax") if name == "attention-square")
    model = build("MultiHeadAttention(1, i * i, decode=False, rngs=rngs)", {"i": count})
    assert f"Write num_heads={count}" in refusal(
        lambda: tfless.port(folder / "attention-square.keras", model)
    )


class SmallCnn(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 4, (3, 3), 2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, epsilon=1e-3, use_running_average=True, rngs=rngs)
        self.mix = nnx.Conv(4, 4, (3, 3), feature_group_count=4, use_bias=False, rngs=rngs)
        self.top = nnx.List([nnx.Linear(64, 6, rngs=rngs), nnx.LayerNorm(6, epsilon=1e-3, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.head = nnx.Linear(6, 6, rngs=rngs)

    def __call__(self, x):
        x = self.mix(nnx.relu(self.norm(self.stem(x)))).reshape(len(x), -1)
        return self.head(self.top[1](self.top[0](x)))


def whole_cnn(folder):
    model = build("SmallCnn(rngs)", {"SmallCnn": SmallCnn})
    assert not tfless.port(folder / "cnn.keras", model).notes
    return compare(folder, "cnn", model)


def check_keras(folder):
    # Each new shape costs JAX a compilation, and square shapes hide the most.
    cases = [
        it for it in variants("flax") if it[0].endswith("square") or not it[0].startswith(("stacked", "bi"))
    ]
    checks = {name: partial(layer, folder, name, case, sizes) for name, case, sizes in cases}
    others = (gru_needs_its_bias, keras_2_hard_sigmoid, heads, whole_cnn)
    checks |= {check.__name__: partial(check, folder) for check in others}
    return outcomes(checks)
