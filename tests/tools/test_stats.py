import html.parser

import numpy as np
import pytest

import tfless

import samples
from builders import CHECKPOINTS

rng = np.random.default_rng(0)
ARRAYS = {
    "normal": rng.normal(size=2_500_000).astype(np.float32),
    "offset": 1e9 + rng.normal(size=200_000),
    "growing": np.geomspace(1e-30, 1e30, 300_000),
    "narrow": np.float32(1e7) + rng.integers(0, 5, 600_000).astype(np.float32),
    "minute": rng.normal(size=1000).astype(np.float32) * np.float32(1e-42),
    "half": rng.normal(size=1000).astype(np.float16),
    "bytes": rng.integers(-128, 128, 100_000, dtype=np.int8),
    "flags": rng.random(100) < 0.3,
    "constant": np.full(600_000, 0.1),
    "zeros then ones": np.repeat(np.float32([0, 1]), 300_000),
    "holes": np.array([1, np.nan, 0, -np.inf, -0.0, np.inf, 3] * 20_000),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_against_numpy(name):
    found, values = tfless.stats(ARRAYS, [name])[name], ARRAYS[name].astype(np.float64)
    finite = values[np.isfinite(values)]
    assert (found.min, found.max) == (finite.min(), finite.max())
    assert (found.mean, found.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-7, abs=1e-12)
    assert (found.zeros, found.nans, found.infs) == (
        (values == 0).sum(),
        np.isnan(values).sum(),
        np.isinf(values).sum(),
    )
    assert found.counts == np.histogram(finite, found.edges)[0].tolist()
    assert sum(found.counts) == len(finite) and len(found.counts) <= 64


def test_extremes():
    largest = np.finfo(np.float64).max
    arrays = {
        "wide": np.repeat([-largest, largest], 270_000),
        "tiny": [5e-324, -5e-324],
        "int": np.uint64([2**64 - 1, 2**64 - 2]),
        "nan": [np.nan],
        "complex": [3 + 4j, complex(np.inf, np.nan)],
    }
    found = tfless.stats(arrays)
    assert found["wide"].std == pytest.approx(largest) and abs(found["wide"].mean) < largest / 1e9
    assert np.isfinite(found["wide"].edges).all()
    assert (found["tiny"].min, found["int"].min, found["int"].max) == (-5e-324, 2**64 - 2, 2**64 - 1)
    assert (found["nan"].nans, found["nan"].mean, found["nan"].counts) == (1, None, [])
    assert (found["complex"].max, found["complex"].nans) == (5, 1)


def test_every_dtype():
    found = tfless.stats(CHECKPOINTS / "v2-dtypes")
    for name, array in samples.every_dtype(samples.V2_DTYPES).items():
        it = found[name]
        assert sum(it.counts) + it.nans + it.infs == (0 if array.dtype == object else array.size)
    assert found["int4/matrix"].min == samples.sample("int4", (3, 5)).astype(int).min() < 0


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_pages(tmp_path, cli):
    name = '</td><script src="x">alert(1)</script><img onerror=a>'
    tfless.save(tmp_path / "&lt;b.safetensors", {name: np.float32([1, 2, np.nan])})
    assert cli("stats", tmp_path / "&lt;b.safetensors", "--html", tmp_path / "page.html").status == 1
    assert cli("stats", tmp_path / "&lt;b.safetensors", "--html", tmp_path / "page.html").status == 2
    for page in (
        (tmp_path / "page.html").read_text("utf-8"),
        tfless.open(tmp_path / "&lt;b.safetensors")._repr_html_(),
    ):
        parsed = Tags(page)
        assert name in parsed.text and "table" in parsed.tags
        assert not parsed.tags & {"img", "b", "src", "href", "onerror"} and "<script src" not in page


@pytest.mark.parametrize("start", [0, 1e-3])
def test_a_tensor_that_starts_with_one_value_keeps_its_bins(start):
    values = np.concatenate([np.full(3_000_000, start), rng.normal(0, 0.01, 1000)]).astype(np.float32)
    found = tfless.stats({"a": values})["a"]
    assert len(found.counts) > 30
    assert found.counts == np.histogram(values, found.edges)[0].tolist()


def test_small_tensors_come_out_the_same_together_as_alone():
    tensors = {
        f"scale{power}": rng.normal(0, 10.0**power, 50).astype(np.float32) for power in range(-44, 38, 9)
    }
    tensors |= {"nan": np.float32([1, np.nan]), "zeros": np.zeros(5, "f2"), "one": np.float32(0.1)}
    tensors |= {"far": np.float32([1e30, 1.0000001e30]), "inf": np.float16([-np.inf, 2, 0])}
    for name, together in tfless.stats(tensors).items():
        alone = tfless.stats(tensors, [name])[name]
        assert (together.mean, together.std) == pytest.approx((alone.mean, alone.std), rel=1e-9, abs=0)
        together.mean, together.std = alone.mean, alone.std
        assert together == alone


def test_choosing_and_naming(cli):
    path = CHECKPOINTS / "keras"
    chosen = ["--names", "variable", "--include", "kernel$", "--exclude", "^adam", "--json"]
    names = [tensor["name"] for tensor in cli("ls", path, *chosen).json["tensors"]]
    assert names and all(name.endswith("/kernel") for name in names)
    assert sorted(tensor["name"] for tensor in cli("stats", path, *chosen).json["tensors"]) == names
    assert list(tfless.stats(path, names[:1], naming="variable")) == names[:1]
    assert cli("diff", path, path, *chosen).json["equal"] == len(names)


@pytest.mark.parametrize("call", [tfless.open, tfless.load, tfless.verify, tfless.stats, tfless.diff])
def test_a_misspelt_keyword_is_refused(call):
    sources = [{"a": np.ones(1)}] * (2 if call is tfless.diff else 1)
    with pytest.raises(TypeError, match="verfy"):
        call(*sources, verfy=False)
