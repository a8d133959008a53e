"""The forms in which a model comes, and what a wrong argument raises."""

from types import SimpleNamespace

import pytest
from graph.cases import GRAPHS

from tfless import errors, graph
from tfless.proto.schema import parse

FROZEN = (GRAPHS / "frozen.pb").read_bytes()
MODEL = graph.load(GRAPHS / "tf2")


@pytest.mark.parametrize(
    "given",
    [
        FROZEN,
        bytearray(FROZEN),
        bytes(GRAPHS / "frozen.pb"),
        SimpleNamespace(as_graph_def=lambda: parse("graph", "GraphDef", FROZEN)),
    ],
    ids=["bytes", "bytearray", "a path in bytes", "tf.Graph"],
)
def test_a_graph_in_memory(given):
    assert graph.summarize(given) == graph.summarize(GRAPHS / "frozen.pb")


def test_text_in_memory_and_bytes_that_are_cut_off():
    assert [node.op for node in graph.load(b"node { name: 'a' op: 'NoOp' }").nodes] == ["NoOp"]
    with pytest.raises(errors.TruncatedError):
        graph.load(FROZEN[:30])


def test_a_model_stands_for_its_file():
    assert graph.load(MODEL) is MODEL
    assert graph.load(MODEL, ["serve"]).path == graph.load_all(MODEL)[0].path == MODEL.path


def test_the_nearest_of_patch_releases():
    assert graph.nearest_release("2.4.1", ["2.13.1", "2.5.0"]) == "2.5"


def test_a_missing_name_lists_the_others():
    with pytest.raises(errors.NotFoundError, match=r"no signature 'serve'.*serving_default"):
        MODEL.signatures["serve"]
    attrs = graph.load(FROZEN).nodes[0].attrs
    with pytest.raises(errors.NotFoundError, match="no attribute 'T'; there are: dtype, shape") as caught:
        attrs["T"]
    assert isinstance(caught.value, KeyError)
    assert (attrs.get("T"), MODEL.signatures.get("serve")) == (None, None)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: graph.load(MODEL, tags=3),
        lambda: graph.load(MODEL, tags=b"serve"),
        lambda: graph.nearest_release("2.4", "2.5"),
        lambda: graph.nearest_release("2.4", MODEL),
        lambda: list(graph.format_nodes(MODEL)),
        lambda: list(graph.format_nodes(["x"])),
        lambda: graph.describe_node("x"),
    ],
)
def test_a_wrong_argument(mistake):
    with pytest.raises(errors.InvalidTypeError):
        mistake()
