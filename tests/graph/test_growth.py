"""Work grows in step with a graph. It is counted in calls, which do not depend on the machine."""

import cProfile

import numpy as np
import pytest

from tfless import graph, ops
from tfless.graph.references import used_functions

from support import DATA, run_python


def calls(work, *arguments):
    with cProfile.Profile() as profile:
        work(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


def joined_batch_norms(count):
    built = ops.Graph()
    image, ones = built.placeholder("float32", [1, 2, 4, 4]), built.constant(np.ones(2, np.float32))
    options = {"data_format": "NCHW", "is_training": False}
    norms = [built.add("FusedBatchNormV3", image, ones, ones, ones, ones, **options)[0] for _ in range(count)]
    built.add("ConcatV2", norms, 1, name="y")
    return built.as_graph_def()


def repair_for_1_13(model):
    assert len(graph.repair(model, "1.13").changes) == 2


@pytest.mark.parametrize("job", [graph.findings, repair_for_1_13])
def test_a_node_with_many_inputs_is_not_read_again_for_each(job):
    job(joined_batch_norms(2))
    usual, large = (calls(job, joined_batch_norms(count)) for count in (100, 400))
    assert large < 4 * usual


def test_copying_a_model_imports_no_array_library(tmp_path):
    script = "import sys, tfless.graph; tfless.graph.load(sys.argv[1]).save(sys.argv[2]); print(*sys.modules)"
    modules = run_python("-c", script, DATA / "graphs/tf2", tmp_path / "copy").stdout.split()
    assert "tfless.formats.checkpoint.saved_model" in modules
    assert "numpy" not in modules


def test_functions_are_found_in_lists_in_one_another_and_in_private_attributes():
    node = ops.NodeDef(name="node", op="Custom")
    node.attr["_output_shapes"].list.shape.add()
    node.attr["_private"].func.name = "private"
    node.attr["branches"].list.func.add(name="listed").attr["f"].func.name = "inner"
    library = ops.Graph().as_graph_def().library
    functions = {name: library.function.add() for name in ("private", "listed", "inner", "unused")}
    assert used_functions([node], functions) == {"private", "listed", "inner"}
