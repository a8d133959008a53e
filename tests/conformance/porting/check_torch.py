"""In the TORCH judge. A check gives its difference from TensorFlow's output, or None if it only asserts."""

import shutil
from functools import partial

import numpy as np
import torch
import torch_models as models
from checking import error_against, outcomes, refusal
from layer_cases import variants
from torch import nn

import tfless

CNN_FILES = ["cnn.keras", "cnn.h5", "cnn.weights.h5", "cnn-checkpoint", "cnn-export", "cnn-frozen.pb"]
CNN_FILES += ["cnn-keras2", "cnn-keras2.h5", "cnn-keras2-checkpoint"]
lstm = partial(nn.LSTM, batch_first=True)
TF1_MODELS = {
    "slim": models.SlimCnn,
    "raw": models.tanh_network,
    "basic_lstm": partial(lstm, 3, 4),
    "forgetful": partial(lstm, 3, 4),
    "block_lstm": partial(lstm, 3, 4),
    "projected": partial(lstm, 3, 4, proj_size=2),
    "multi": partial(lstm, 4, 4, 3),
    "both_ways": partial(lstm, 3, 4, 2, bidirectional=True),
    "basic_rnn": partial(nn.RNN, 3, 4, batch_first=True),
}


def compare(folder, name, model, is_channels_first=False):
    return error_against(folder, name, partial(models.run, model, is_channels_first=is_channels_first))


def ported(folder, name, file, build, **options):
    model = build()
    tfless.port(folder / file, model, **options)
    return compare(folder, name, model)


def tune(folder, name, model, source, destination, is_channels_first=False, **options):
    """Change every parameter that may change, port back, and record what TensorFlow must then compute."""
    with torch.no_grad():
        for parameter in model.parameters():
            if not bool((parameter == 1).all()):  # A gamma that the source lacks.
                parameter += 0.1 * torch.randn_like(parameter)
    with tfless.port_back(model, folder / source, **options) as view:
        tfless.save(folder / destination, view, overwrite=True)
    x = np.load(folder / f"{name}.npz")["x"]
    np.savez(folder / f"{name}-tuned.npz", x=x, y=models.run(model, x, is_channels_first))


def layer(folder, name, case, sizes):
    model = eval(case.torch, vars(nn) | sizes)
    by_order = name.startswith(("stacked", "bidirectional"))
    tfless.port(folder / f"{name}.keras", model, by_order=by_order)
    error = compare(folder, name, model, case.is_channels_first)
    tune(
        folder, name, model, f"{name}.keras", f"{name}-tuned.keras", case.is_channels_first, by_order=by_order
    )
    return error


def layer_layout(folder, name, case, sizes):
    model = eval(case.torch, vars(nn) | sizes)
    with tfless.edit(folder / f"{name}.keras", layout="torch", rename={r"^\w+\.": ""}) as view:
        model.load_state_dict(tfless.load(view, framework="torch"))
    return compare(folder, name, model, case.is_channels_first)


def cnn_layout(folder, file):
    tfless.convert(folder / file, folder / "laid-out.safetensors", layout="torch", overwrite=True)
    state = tfless.load(folder / "laid-out.safetensors", framework="torch")
    model = models.SmallCnn()
    model.load_state_dict({name.removeprefix("net."): value for name, value in state.items()})
    return compare(folder, "cnn", model)


def settings(folder, file):
    model = models.SmallCnn(eps=1e-5, stride=1)
    text = refusal(lambda: tfless.port(folder / file, model))
    assert "Write eps=0.001" in text and "Write stride=2" in text, text
    assert len(tfless.port(folder / file, model, strict=False).problems) == 2
    report = tfless.port(folder / file, models.SmallCnn())
    assert "F.pad(x, (0, 1, 0, 1))" in str(report) and "flatten after a convolution" in str(report), report
    assert len(report.notes) == 2, report


def refused(folder, file, model, words):
    text = refusal(lambda: tfless.port(folder / file, model))
    assert words in text, text


def bert(folder, prefix, **options):
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig.from_pretrained(folder / "bert")).eval()
    tfless.port(folder / "bert" / prefix, model, **options)

    def run(ids):
        output = model(torch.from_numpy(ids))
        return torch.cat([output.last_hidden_state, output.pooler_output[:, None]], 1).detach()

    return error_against(folder, "bert", run)


def same_state(one, other):
    for (name, ours), theirs in zip(one.state_dict().items(), other.state_dict().values(), strict=True):
        assert torch.equal(ours, theirs), name


def loaders(folder):
    """transformers' own loaders, unchanged, give the values that TensorFlow read."""
    tfless.install_as_tensorflow()
    import transformers
    from transformers.models.bert.modeling_bert import load_tf_weights_in_bert
    from transformers.models.gpt2.modeling_gpt2 import load_tf_weights_in_gpt2
    from transformers.models.t5.modeling_t5 import load_tf_weights_in_t5

    def values(arrays):
        return sorted(np.sort(np.asarray(array), axis=None).tobytes() for array in arrays)

    bert = transformers.BertConfig.from_pretrained(folder / "bert")
    gpt2 = transformers.GPT2Config(vocab_size=20, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    t5 = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    loaded = {}
    for load, build, config, prefix in (
        (load_tf_weights_in_bert, transformers.BertForPreTraining, bert, "bert/bert_model.ckpt"),
        (load_tf_weights_in_gpt2, transformers.GPT2Model, gpt2, "gpt2.ckpt"),
        (load_tf_weights_in_t5, transformers.T5Model, t5, "t5.ckpt"),
    ):
        model = loaded[build] = load(build(config), config, str(folder / prefix))
        read = np.load(folder / f"{prefix}-read.npz")
        weights = [read[name] for name in read if "adam" not in name and name != "global_step"]
        assert values(parameter.detach() for parameter in model.parameters()) == values(weights), prefix

    model = transformers.BertForPreTraining(bert)
    tfless.port(folder / "bert/bert_model.ckpt", model)
    same_state(model, loaded[transformers.BertForPreTraining])
    tfless.porting.add_rule(
        transformers.Conv1D,
        "dense",
        lambda weights, target: {
            "weight": weights["kernel"].reshape(-1, target.module.nf),
            "bias": weights["bias"],
        },
    )
    model = transformers.GPT2Model(gpt2)
    tfless.port(folder / "gpt2.ckpt", model)
    same_state(model, loaded[transformers.GPT2Model])


def tune_files(folder):
    for file, destination in (
        ("cnn.h5", "cnn-tuned.h5"),
        ("cnn-checkpoint", "cnn-tuned"),
        ("cnn-keras2-checkpoint", "cnn-keras2-tuned"),
    ):
        model = models.SmallCnn()
        tfless.port(folder / file, model)
        torch.manual_seed(0)
        tune(folder, "cnn", model, file, destination)


def keras_checks(folder):
    checks = {}
    for name, case, sizes in variants("torch"):
        checks[name] = partial(layer, folder, name, case, sizes)
        if not name.startswith(("stacked", "bidirectional", "separable")):
            checks[f"{name} layout"] = partial(layer_layout, folder, name, case, sizes)
    for file in CNN_FILES:
        checks[file] = partial(ported, folder, "cnn", file, models.SmallCnn)
    for file in ("cnn.keras", "cnn.h5", "cnn-keras2", "cnn-export", "cnn-keras2-checkpoint"):
        checks[f"{file} layout"] = partial(cnn_layout, folder, file)
    for file in ("cnn.keras", "cnn.h5", "cnn-keras2", "cnn-export", "cnn-frozen.pb"):
        checks[f"{file} settings"] = partial(settings, folder, file)
    for ending in (".weights.h5", "-checkpoint", "-export", "-keras2", "-keras2-checkpoint"):
        file = f"subclassed{ending}"
        checks[file] = partial(
            ported, folder, "subclassed", file, models.two_layers, by_order="export" in file
        )
    heads = next(sizes["i"] for name, _, sizes in variants("torch") if name == "attention-square")
    return checks | {
        "ResNet50": partial(
            ported, folder, "ResNet50", "ResNet50.keras", models.ResNet50, rename=models.RESNET_NAMES
        ),
        "MobileNetV2": partial(
            ported, folder, "MobileNetV2", "MobileNetV2.keras", models.MobileNetV2, by_order=True
        ),
        "module": partial(ported, folder, "module", "module", models.embedding_and_linear),
        "BERT": partial(bert, folder, "encoder.ckpt"),
        "BERT without its heads": partial(bert, folder, "bert_model.ckpt", exclude="^cls/"),
        "BERT, not strictly": partial(bert, folder, "bert_model.ckpt", strict=False),
        "reset_after": partial(refused, folder, "reset_before.keras", nn.GRU(3, 4), "reset_after=False"),
        "hard_sigmoid": partial(refused, folder, "hard_sigmoid.keras", nn.LSTM(3, 4), "hard_sigmoid"),
        "heads": partial(
            refused,
            folder,
            "attention-square.keras",
            nn.MultiheadAttention(heads**2, 1),
            f"Write num_heads={heads}",
        ),
        "port_back": partial(tune_files, folder),
        "loaders": partial(loaders, folder),
    }


def tf1_model(folder, name):
    model = TF1_MODELS[name]()
    tfless.port(folder / name, model, by_order=name == "raw")
    error = compare(folder, name, model)
    tune(folder, name, model, name, f"{name}-tuned", by_order=name == "raw")
    return error


def tf1_layout(folder, name):
    model = TF1_MODELS[name]()
    with tfless.edit(folder / name, layout="torch", rename={r"^\w+\.": ""}) as view:
        model.load_state_dict(tfless.load(view, framework="torch"))
    return compare(folder, name, model)


def unknown_forget_bias(folder):
    source, model = folder / "forgetful-bare", TF1_MODELS["forgetful"]()
    for work in (
        partial(tfless.port, source, model),
        partial(tfless.port, source, model, strict=False),
        partial(tfless.port_back, model, source),
        partial(tfless.edit, source, layout="torch"),
    ):
        text = refusal(work)
        assert "forget_bias=1.0" in text, text
    tfless.port(source, model, forget_bias=0.25)
    with tfless.port_back(model, source, forget_bias=0.25) as back:
        assert tfless.diff(source, back, atol=1e-6).same


def damaged_graph(folder):
    for suffix in (".index", ".data-00000-of-00001"):
        shutil.copy(folder / f"slim{suffix}", folder / f"cut{suffix}")
    (folder / "cut.meta").write_bytes((folder / "slim.meta").read_bytes()[:5000])
    text = refusal(partial(tfless.port, folder / "cut", models.SlimCnn()))
    assert "cut.meta" in text and "tfless convert" in text, text
    tfless.convert(folder / "cut", folder / "copy" / "m")
    notes = "\n".join(tfless.port(folder / "copy" / "m", models.SlimCnn()).notes)
    assert "use_ema=True" in notes, notes


def tf1_checks(folder):
    checks = {}
    for name, build in TF1_MODELS.items():
        checks[name] = partial(tf1_model, folder, name)
        checks[f"{name} frozen"] = partial(
            ported, folder, name, f"{name}-frozen.pb", build, by_order=name == "raw"
        )
        if name != "raw":
            forget_bias = {"forgetful": 0.25, "block_lstm": 0.5}.get(name, 1.0)
            checks[f"{name} bare"] = partial(
                ported, folder, name, f"{name}-bare", build, forget_bias=forget_bias
            )
        if name not in ("raw", "slim"):
            checks[f"{name} layout"] = partial(tf1_layout, folder, name)
    return checks | {
        "averages": partial(ported, folder, "slim-ema", "slim", models.SlimCnn, use_ema=True),
        "unknown forget_bias": partial(unknown_forget_bias, folder),
        "damaged graph": partial(damaged_graph, folder),
        "tf1_gru": partial(refused, folder, "tf1_gru", nn.GRU(3, 4), "reset_after=False"),
        "peepholes": partial(refused, folder, "peepholes", nn.LSTM(3, 4), "peepholes"),
    }


def check_keras(folder):
    return outcomes(keras_checks(folder))


def check_tf1(folder):
    return outcomes(tf1_checks(folder))
