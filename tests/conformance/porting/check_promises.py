"""In the TORCH judge: what `port` promises of matching, of failure and of its report. Each only asserts."""

import copy
from collections import OrderedDict
from functools import partial

import numpy as np
import torch
from checking import outcomes, refusal
from torch import nn

import tfless

RANDOM = np.random.default_rng(0)
PROMISES = []
promise = PROMISES.append


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def dense(*names, shape=(4, 4)):
    return {
        f"{name}/{leaf}": noise(*size)
        for name in names
        for leaf, size in (("kernel", shape), ("bias", shape[1:]))
    }


def linears(*names):
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))


def holds(model, source, **layers):
    for target, name in layers.items():
        np.testing.assert_array_equal(model.get_submodule(target).weight.detach().T, source[f"{name}/kernel"])


def untouched(source, model, *words, **options):
    before = copy.deepcopy(model.state_dict())
    text = refusal(lambda: tfless.port(source, model, **options))
    assert all(word in text for word in words), text
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@promise
def names_ignore_separators_and_a_prefix(folder):
    source, model = dense("net/Up_1/a", "net/up/1b"), linears("up1b", "up1_a")
    tfless.port(source, model)
    holds(model, source, up1_a="net/Up_1/a", up1b="net/up/1b")


@promise
def several_fits_are_listed(folder):
    source, model = dense("dense", "dense_10", "dense_2"), linears("c", "b", "a")
    for strict in (True, False):
        untouched(
            source, model, "dense, dense_2, dense_10", "c, b, a", "rename=", "by_order=True", strict=strict
        )
    assert "went by their names" in tfless.port(source, model, by_order=True).notes[0]
    holds(model, source, c="dense", b="dense_2", a="dense_10")
    tfless.port(source, model, rename={"dense": "a", "dense_2": "c"})
    holds(model, source, a="dense", c="dense_2", b="dense_10")


@promise
def numbers_that_count_from_another_start(folder):
    source, model = dense("dense", "dense_1", "dense_2"), linears("dense1", "dense2", "dense3")
    untouched(source, model, "Several layers fit")
    tfless.port(source, model, by_order=True)
    holds(model, source, dense1="dense", dense2="dense_1", dense3="dense_2")
    untouched(source, linears("dense1", "dense2", "out"), "Several layers fit")
    untouched(
        dense("layer_1", "layer_2"), nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)), "Several"
    )


@promise
def renames(folder):
    source, model = dense("a", "b"), linears("a", "b")
    for rename in ({"a": "b", "b": "a"}, {"^a$": "c", "^b/": "a/", "c": "b"}, {"a": "b", "b": "a"}.get):
        model = linears("a", "b")
        tfless.port(source, model, rename=rename)
        holds(model, source, a="b", b="a")
    source, model = dense("net/a", "net/b"), linears("0", "1")
    tfless.port(source, model, rename={"a": "1", "b": "0"})
    holds(model, source, **{"0": "net/b", "1": "net/a"})
    untouched(source, model, "'z' matches no layer", rename={"z": "a"})


@promise
def berts_attention_fills_one_module(folder):
    names = [f"attention/self/{name}" for name in ("query", "key", "value")]
    source, model = dense(*names, "attention/output/dense"), nn.MultiheadAttention(4, 2)
    tfless.port(source, model)
    holds(model, source, out_proj="attention/output/dense")
    np.testing.assert_array_equal(model.in_proj_weight.detach()[4:8].T, source["attention/self/key/kernel"])


@promise
def the_offered_rename_works(folder):
    cells = [f"rnn/multi_rnn_cell/cell_{level}/lstm_cell" for level in range(2)]
    model = nn.ModuleDict({"low": nn.LSTMCell(2, 2), "high": nn.LSTMCell(2, 2)})
    source = dense(*cells, shape=(4, 8))
    untouched(source, model, "rename={'rnn/l0': 'low'}")
    report = tfless.port(source, model, rename={"rnn/l0": "low"}, forget_bias=1.0)
    assert report.pairings[0].sources == (f"{cells[0]}/kernel",)


@promise
def everything_is_accounted_for(folder):
    untouched(dense("a") | dense("b", shape=(4, 2)), linears("a"), "No layer of the model takes b [4, 2]")
    untouched(dense("a"), linears("a", "b"), "Nothing in the source fills b.weight [4, 4]")
    untouched(dense("a") | dense("b", shape=(4, 2)), linears("a", "b"), "[2, 4], and the model's is [4, 4]")
    untouched({"a/kernel": noise(4, 4)}, linears("a"), "Write bias=False")
    untouched(dense("a"), nn.Linear(4, 4, bias=False), "values for bias")
    source, model = dense("a") | dense("b", shape=(4, 2)) | {"step": np.int64(3)}, linears("a", "b")
    report = tfless.port(source, model, strict=False)
    holds(model, source, a="a")
    assert (report.unfilled, report.unused) == (["b.weight", "b.bias"], ["b/bias", "b/kernel"])
    assert report.ignored == ["step"]


@promise
def damage_leaves_the_model_alone(folder):
    """The file is too large to be kept in memory between the check and the copy."""
    source = dense("a", "b", shape=(2500, 2101))
    model = nn.ModuleDict({name: nn.Linear(2500, 2101) for name in "ab"})
    tfless.save(folder / "large", source, overwrite=True)
    data = folder / "large.data-00000-of-00001"
    sound = data.read_bytes()
    data.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    untouched(folder / "large", model, "checksum")
    untouched(folder / "large", copy.deepcopy(model).double(), "checksum")
    data.write_bytes(sound[:-1])
    untouched(folder / "large", model, "truncated")
    data.write_bytes(sound)
    for filled in (copy.deepcopy(model).double(), model):
        tfless.port(folder / "large", filled)
        holds(filled, source, a="a", b="b")


@promise
def other_dtypes_and_strides(folder):
    source = dense("a", "b")
    model = linears("a", "b").bfloat16().requires_grad_(False)
    tfless.port(source, model)
    assert torch.equal(model.a.weight, torch.from_numpy(source["a/kernel"]).T.bfloat16())
    source["b/bias"][0] = 1e6
    untouched(source, linears("a", "b").half(), "float16")
    source, model = {"c/kernel": noise(3, 2, 70, 5)}, nn.Conv2d(70, 5, (3, 2), bias=False)
    tfless.port(source, model.to(memory_format=torch.channels_last))
    np.testing.assert_array_equal(model.weight.detach().permute(2, 3, 1, 0), source["c/kernel"])
    assert "to_empty" in refusal(lambda: tfless.port(source, nn.Linear(2, 2, device="meta")))


@promise
def tied_parameters(folder):
    model = nn.ModuleDict({"words": nn.Embedding(5, 4), "head": nn.Linear(4, 5, bias=False)})
    model.head.weight = model.words.weight
    source = {"words/embeddings": noise(5, 4)}
    assert not tfless.port(source, model).unfilled
    tfless.port(source | {"head/kernel": source["words/embeddings"].T}, model)
    untouched(source | {"head/kernel": noise(4, 5)}, model, "ties words.weight to head.weight")


class Custom(nn.Module):
    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))


@promise
def layers_without_a_rule(folder):
    model = nn.ModuleDict({"norm": Custom(weight=4, bias=4), "top": Custom(token=(1, 1, 4))})
    source = {"norm/gamma": noise(4), "norm/beta": noise(4), "cls": noise(1, 1, 4)}
    tfless.port(source, model)
    np.testing.assert_array_equal(model.norm.bias.detach(), source["norm/beta"])
    np.testing.assert_array_equal(model.top.token.detach(), source["cls"])
    untouched(dense("fc"), nn.ModuleDict({"fc": Custom(weight=(4, 4), bias=4)}), "fc.weight", "add_rule")


@promise
def an_added_rule_runs_both_ways(folder):
    class Gated(Custom):
        pass

    def convert(weights, target):
        gate, up = weights["kernel"].T.split(2)
        return {"gate": gate, "up": up}

    tfless.porting.add_rule(Gated, "dense", convert)
    source, model = {"mlp/kernel": noise(3, 4)}, Gated(gate=(2, 3), up=(2, 3))
    tfless.port(source, model)
    np.testing.assert_array_equal(model.up.detach(), source["mlp/kernel"][:, 2:].T)
    assert tfless.diff(tfless.port_back(model, source), source).same


@promise
def what_the_source_lacks_cannot_go_back(folder):
    source = {f"bn/{leaf}": noise(3) for leaf in ("beta", "moving_mean", "moving_variance")}
    model = nn.BatchNorm1d(3)
    assert "Keras's and slim's default is 1e-3" in tfless.port(source, model).notes[0]
    model.weight.data[0] = 2
    assert "Freeze it" in refusal(lambda: tfless.port_back(model, source))


@promise
def a_time_major_model_is_pointed_out(folder):
    source = {"rnn/kernel": noise(3, 8), "rnn/recurrent_kernel": noise(2, 8), "rnn/bias": noise(8)}
    assert "batch_first=True" in tfless.port(source, nn.LSTM(3, 2)).notes[0]
    assert not tfless.port(source, nn.LSTM(3, 2, batch_first=True)).notes


@promise
def a_normalization_is_explained(folder):
    source = dense("fc") | {"scaler/mean": noise(4), "scaler/variance": noise(4)}
    untouched(source, linears("fc"), "If scaler is Keras's Normalization")


@promise
def going_back_past_unmarked_averages_needs_the_optimizer_dropped(folder):
    state = {"optimizer/vars/0": np.int64(1), "optimizer/vars/1": noise(4, 4), "optimizer/vars/2": noise(4)}
    path, model = folder / "averaged.weights.h5", linears("fc")
    tfless.save(path, {"layers/dense/vars/0": noise(4, 4), "layers/dense/vars/1": noise(4)} | state)
    assert "drop_optimizer=True" in refusal(lambda: tfless.port_back(model, path))
    assert len(tfless.port_back(model, path, drop_optimizer=True)) == 2


@promise
def the_report_shows_text_as_text(folder):
    report = tfless.port(dense("<b>\x1b[2J"), nn.Linear(4, 4))
    assert "\x1b" not in str(report) and "transposed" in str(report)
    assert "<b>" not in report._repr_html_() and "&lt;b&gt;" in report._repr_html_()


def check_all(folder):
    return outcomes({check.__name__: partial(check, folder) for check in PROMISES})
