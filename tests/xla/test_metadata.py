import re
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest

from tfless.errors import DataLossError, InvalidArgumentError
from tfless.xla import OpMetadata


def of(**attributes):
    return OpMetadata.from_object(SimpleNamespace(**attributes))


def test_from_object():
    found = of(op_type="Add", op_name=12, source_file=PurePosixPath("a/b.py"), source_line=7)
    assert found == OpMetadata("Add", "12", "a/b.py", 7)
    assert of(op_type=None, source_line=None) == OpMetadata.from_object(None) == OpMetadata()
    assert of(op_name="before\0after").op_name == "before"


@pytest.mark.parametrize(
    ("line", "kept"),
    [("7", 0), (7.0, 0), (2**31, 0), (2**31 - 1, 2**31 - 1), (-(2**31), -(2**31)), (2**99, 0)],
)
def test_a_line_must_be_an_int32(line, kept):
    assert of(source_line=line).source_line == kept


def test_from_object_never_fails():
    class Broken:
        op_name = property(lambda self: 1 / 0)
        op_type = property(lambda self: self)
        source_file = "not utf-8 \udcff"

        def __str__(self):
            raise RuntimeError

    found = OpMetadata.from_proto(OpMetadata.from_object(Broken()).to_proto())
    assert re.fullmatch("<failed conversion of 0x[0-9a-f]+>", found.op_type)
    assert (found.op_name, found.source_file) == ("", r"not utf-8 \udcff")


def test_proto():
    data = b"\x0a\x03Add\x12\x01a\x1a\x04m.py\x20\x07\x78\x02"
    metadata = OpMetadata("Add", "a", "m.py", 7, stack_frame_id=2)
    assert metadata.to_bytes() == data
    assert OpMetadata.from_bytes(data) == metadata
    with pytest.raises(DataLossError):
        OpMetadata.from_bytes(data[:3])
    with pytest.raises(InvalidArgumentError):
        OpMetadata(source_line=2**40).to_proto()
