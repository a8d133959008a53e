"""`tfless check` against what real releases of TensorFlow load."""

import re

import pytest
from graph import cases, judge, recorded

from tfless import graph, ops
from tfless.proto.schema import message_class

from support import ask_judge

each_judge = pytest.mark.parametrize(("release", "name"), judge.JUDGES.items())


@each_judge
def test_the_committed_verdicts_are_tensorflows(release, name, tmp_path):
    paths = cases.made_to_fail(tmp_path) | cases.fixtures() | cases.corpus()
    found, answers = judge.verdicts(name, paths)
    committed = recorded.read()
    assert found == release
    assert {
        key: (mark, error) for key, (mark, error) in answers.items() if mark != committed[key][release]
    } == {}


# Imports in batches, each in a process of its own, because some shape functions crash.
IMPORT_EACH = """
import logging, os
import tensorflow as tf
logging.disable(logging.CRITICAL)

answer = []
while len(answer) < len(given):
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        for data in given[len(answer):]:
            try:
                with tf.Graph().as_default():
                    tf.import_graph_def(tf.compat.v1.GraphDef.FromString(data), name="")
                error = ""
            except Exception as failure:
                error = str(failure)[:300]
            os.write(writer, repr(error).encode() + b"\\n")
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer += pipe.read().splitlines()
    if os.waitpid(child, 0)[1]:
        answer.append("crash")
"""
# Anything else comes from a shape function, which runs only on a node that has passed these checks.
ABOUT_OPS_OR_ATTRS = re.compile(
    r"Op type not registered|NodeDef (mentions|missing|expected)|(Value|Length) for attr|AttrValue"
    r"|is not available in GraphDef|incompatible with expected"
)
PLAIN = {"int": 1, "float": 1.0, "bool": False, "string": "", "type": "float32", "shape": None}
PLAIN |= {"tensor": 1.0, "func": "Neg"}


def plain_value(attr):
    kind, is_list = attr.type.removeprefix("list(").rstrip(")"), attr.type.startswith("list(")
    allowed = ops.attr_to_python(attr.allowed_values) if attr.HasField("allowed_values") else []
    value = allowed[0] if allowed else max(attr.minimum, 1) if attr.type == "int" else PLAIN[kind]
    return ops.attr_from_python([value] * max(attr.minimum, 1) if is_list else value, attr.type)


def one_node_graph(op_def, changed):
    values = {a.name: a.default_value if a.HasField("default_value") else plain_value(a) for a in op_def.attr}
    values |= changed
    message = message_class("graph", "GraphDef")(versions={"producer": 27})
    for arg in op_def.input_arg:
        types = [values[arg.type_attr].type if arg.type_attr else arg.type]
        types = values[arg.type_list_attr].list.type if arg.type_list_attr else types
        for dtype in list(types) * (values[arg.number_attr].i if arg.number_attr else 1):
            attrs = {"dtype": ops.AttrValue(type=dtype), "shape": ops.AttrValue(shape={"unknown_rank": True})}
            source = "VariableV2" if arg.is_ref else "Placeholder"
            message.node.add(name=f"in{len(message.node)}", op=source, attr=attrs)
    message.node.add(name="n", op=op_def.name, input=[node.name for node in message.node], attr=values)
    return message


@pytest.fixture(scope="module")
def sweep():
    """Every version of every op, and each dtype or string that one version allows and another does not."""
    versions = {}
    for release in ops.releases():
        for name, op_def in ops.registry(release).items():
            versions.setdefault(name, {})[id(op_def)] = op_def
    graphs = {}
    for name, by_identity in versions.items():
        allowed = {}
        for op_def in by_identity.values():
            changes = [{}]
            for attr in op_def.attr:
                if attr.type in ("type", "string") and attr.HasField("allowed_values"):
                    choices = ops.attr_to_python(attr.allowed_values)
                    known = allowed.setdefault(attr.name, set(choices))
                    changes += [{attr.name: ops.attr_from_python(c)} for c in choices if c not in known]
                    known.update(choices)
            for changed in changes:
                message = one_node_graph(op_def, changed)
                graphs[message.SerializeToString(deterministic=True)] = name, message
    return {data: (name, graph.compatible_releases(message)) for data, (name, message) in graphs.items()}


@each_judge
def test_every_version_of_every_op(release, name, sweep):
    errors = ask_judge(name, IMPORT_EACH, list(sweep))
    refused = [bool(ABOUT_OPS_OR_ATTRS.search(error)) for error in errors]
    differences = [
        (op, error)
        for (op, releases), error, is_refused in zip(sweep.values(), errors, refused, strict=True)
        if is_refused == (release in releases)
    ]
    print(f"{release}: {len(errors)} graphs, {sum(refused)} refused, {errors.count('crash')} crashes")
    assert differences == []
    assert 100 < sum(refused) < len(refused) - 1000
