"""In the TORCH judge: the models of hidden_order.py. `by_order` is right, or refuses."""

import ast
from functools import partial

import numpy as np
import torch
from check_graphs import ported
from checking import outcomes, refusal
from torch import nn

import tfless


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.att = nn.MultiheadAttention(8, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 8)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.norm(self.mlp(self.att(x, x, x)[0])))


def in_doubt_until_renamed(folder, source, model, rename):
    assert "by_order cannot help" in refusal(lambda: tfless.port(folder / source, model, by_order=True))
    return ported(folder, source, model, by_order=True, rename=rename)


def offered_rule(source, model):
    text = refusal(lambda: tfless.port(source, model, by_order=True))
    return ast.literal_eval(text.partition("add rename=")[2].partition(".\n")[0])


def attributes_alone(folder):
    numbers = offered_rule(folder / "gated2.keras", mlp())
    text = refusal(lambda: tfless.port(folder / "gated2.keras", mlp(), by_order=True, rename=numbers))
    assert "by_order cannot help" in text
    return ported(folder, "gated2.keras", mlp(), rename=numbers | {"gate/up": "0"})


def the_offered_rule_spares_an_embedding(folder):
    rule = offered_rule(folder / "transformer2.keras", Transformer())
    return ported(folder, "transformer2.keras", Transformer(), by_order=True, rename=rule)


def bare_and_back(folder):
    model, source = Transformer(), "transformer2.weights.h5"
    rename = {"norm/0$": "norm/gamma", "norm/1$": "norm/beta", "^layers/dense$": "head"}
    norms = {old: new for old, new in rename.items() if old.startswith("norm")}
    text = refusal(lambda: tfless.port(folder / source, model, by_order=True, rename=norms))
    assert "by_order cannot help" in text
    error = ported(folder, source, model, by_order=True, rename=rename)
    with torch.no_grad():
        model.mlp[0].weight.mul_(2)
        tokens = np.load(folder / "transformer2.npz")["x"]
        np.savez(folder / "back.npz", x=tokens, y=model(torch.from_numpy(tokens)))
    with tfless.port_back(model, folder / source, by_order=True, rename=rename) as view:
        tfless.save(folder / "back.safetensors", view)
    return error


def check_all(folder):
    port, doubt = (
        partial(partial, ported, folder, by_order=True),
        partial(partial, in_doubt_until_renamed, folder),
    )
    normed = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    checks = {
        "a config orders the blocks": port("transformer3.keras", Transformer()),
        "a list orders its members": port("listed.weights.h5", mlp()),
        "default names order attributes": port("gated3.keras", mlp()),
        "attributes alone": partial(attributes_alone, folder),
        "a frozen base": doubt(
            "numbered.h5", nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {"base/fc1": "0"}
        ),
        "one with norms": doubt("normed.h5", normed, {"base/low": "0", "base/low_norm": "1"}),
        "numbered norms": partial(the_offered_rule_spares_an_embedding, folder),
        "bare weights": partial(bare_and_back, folder),
    }
    return outcomes(checks)
