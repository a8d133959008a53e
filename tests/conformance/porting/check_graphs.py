"""In the TORCH judge: the models of from_graphs.py."""

from functools import partial

import torch
from checking import error_against, outcomes, refusal
from torch import nn

import tfless


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.LayerNorm(8, eps=1e-3)

    def forward(self, x):
        return self.norm(x + self.attention(x, x, x)[0])


def compare(folder, name, model):
    def run(x):
        result = model.eval()(torch.from_numpy(x))
        return (result[0] if isinstance(result, tuple) else result).detach()

    return error_against(folder, name, run)


def ported(folder, source, model, **options):
    tfless.port(folder / source, model, **options)
    return compare(folder, source.partition(".")[0], model)


def refused(folder, source, model, words):
    text = refusal(lambda: tfless.port(folder / source, model))
    assert words in text, text


def export_layout(folder):
    model = nn.Sequential(Block(), Block())
    rename = {
        r"^encoder\.block\.": "0.",
        r"^encoder\.block_1\.": "1.",
        r"multi_head_attention(_1)?": "attention",
        r"layer_normalization(_1)?": "norm",
    }
    with tfless.edit(folder / "export", layout="torch", rename=rename) as view:
        model.load_state_dict(tfless.load(view, framework="torch"))
    return compare(folder, "export", model)


def check_all(folder):
    port, refuse = partial(partial, ported, folder), partial(partial, refused, folder)
    named = {"(norm)/0$": r"\1/gamma", "(norm)/1$": r"\1/beta"}
    checks = {
        "the graph's forget_bias": port("sharded", nn.LSTM(4, 4, batch_first=True), forget_bias=2.0),
        "relu LSTM": refuse("relu_lstm", nn.LSTM(4, 4), "activation='relu'"),
        "exported relu LSTM": refuse("relu_export", nn.LSTM(8, 8), "activation='relu'"),
        "cell_clip": refuse("clipped", nn.LSTM(4, 4), "cell_clip"),
        "tanh for relu": refuse("relu_rnn", nn.RNN(4, 4), "Write nonlinearity='relu'"),
        "relu RNN": port("relu_rnn", nn.RNN(4, 4, nonlinearity="relu", batch_first=True)),
        "exported attention": port("export", nn.Sequential(Block(), Block()), by_order=True),
        "the same in a functional model": port(
            "functional_export", nn.Sequential(Block(), Block()), by_order=True
        ),
        "its layout": partial(export_layout, folder),
        "numbered norms": refuse("numbered.weights.h5", Block(), f"rename={named}"),
        "named norms": port(
            "numbered.weights.h5", nn.Sequential(Block(), Block()), rename=named, by_order=True
        ),
    }
    return outcomes(checks)
