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
    tfless.save(tmp_path / "<b>.safetensors", {name: np.float32([1, 2, np.nan])})
    assert cli("stats", tmp_path / "<b>.safetensors", "--html", tmp_path / "page.html").status == 1
    assert cli("stats", tmp_path / "<b>.safetensors", "--html", tmp_path / "page.html").status == 2
    for page in (
        (tmp_path / "page.html").read_text("utf-8"),
        tfless.open(tmp_path / "<b>.safetensors")._repr_html_(),
    ):
        parsed = Tags(page)
        assert name in parsed.text and "table" in parsed.tags
        assert not parsed.tags & {"script", "img", "b", "src", "href", "onerror"}
