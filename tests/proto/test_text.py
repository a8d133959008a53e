import math

import pytest
from google.protobuf import text_format

from tfless import errors
from tfless.proto import text
from tfless.proto.schema import message_class
from tfless.proto.text import first_field, parse_text


def tensor(data):
    return parse_text("tensor", "TensorProto", data, "t.pbtxt")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"# only a comment",
        b"dtype: DT_HALF, version_number: -7; int64_val: [0x10, 010, -9223372036854775808]",
        b"dtype: 3 tensor_shape: < dim: [{size: 1}, <size: 2>] dim { name: 'a # b' } >",
        b"float_val: [1, .5, -1e-3f, inf, -Infinity, 1e99] double_val: 1e-320 int_val: []",
        b"bool_val: [t, False, 1, 0] uint64_val: 18446744073709551615",
        rb"""string_val: "a\n\\n\"\0\12\377\x7\x41" 'b"' # c""" + b'\n "\xc3\xa9"',
        b"string_val: ['', '}', \"\\\\\"]",
    ],
)
def test_agrees_with_protobufs_parser(data):
    assert tensor(data) == text_format.Merge(data, message_class("tensor", "TensorProto")())


def test_reads_back_what_protobuf_prints():
    message = message_class("tensor", "TensorProto")(
        tensor_content=bytes(range(256)) * 3, double_val=[math.pi]
    )
    assert tensor(text_format.MessageToString(message).encode()) == message


def test_signed_zigzag_numbers():
    values = [parse_text("graph", "StructuredValue", b"int64_value: %d" % n).int64_value for n in (-3, 2**62)]
    assert values == [-3, 2**62]


def test_bom_crlf_and_unknown_fields():
    data = b'\xef\xbb\xbf# \xff\r\nnew { a: [1, 2] b: "}" [x.y] { c { } } d: [{}] }\r\n'
    data += b"newer: X\r\ndtype: DT_BOOL\r\n"
    assert tensor(data) == tensor(b"dtype: 10")
    assert first_field(data) == "new"
    assert first_field(b"plain words") is None


def test_expanded_any():
    data = b'any_list { value { [type.googleapis.com/tensorflow.AssetFileDef] { filename: "a" } } }'
    (item,) = parse_text("graph", "CollectionDef", data).any_list.value
    assert (item.type_url, item.value) == ("type.googleapis.com/tensorflow.AssetFileDef", b"\x12\x01a")


@pytest.mark.parametrize(
    "line",
    [
        b"dtype: DT_NOPE",
        b"dtype { }",
        b"tensor_shape: 3",
        b"int_val: 2147483648",
        b"int_val: 1.5",
        b"uint32_val: -1",
        b"string_val: bare",
        b'string_val: "\\q"',
        b'string_val: "open',
        b"tensor_shape { >",
        b"}",
        b"= 3",
    ],
)
def test_an_error_gives_the_line(line):
    with pytest.raises(errors.DataLossError, match=r"^t\.pbtxt: line 2: "):
        tensor(b"dtype: 1\n" + line + b"\ndtype: 1\n")


@pytest.mark.parametrize("end", [b"", b"si", b"size:", b'name: "a', b"}\n"])
def test_text_that_is_cut_off(end):
    with pytest.raises(errors.TruncatedError, match="line 2"):
        tensor(b"tensor_shape {\n dim { " + end)


def test_an_escape_beyond_unicode():
    with pytest.raises(errors.DataLossError, match="line 1"):
        tensor(rb'string_val: "\Uffffffff"' + b"\n")


def test_limits(monkeypatch):
    assert tensor(b"a {" * text.MAX_NESTING + b"}" * text.MAX_NESTING) == tensor(b"")
    with pytest.raises(errors.ResourceExhaustedError, match="limit of 100"):
        tensor(b"a {" * 100_000)
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 7)
    with pytest.raises(errors.ResourceExhaustedError, match="binary"):
        tensor(b"dtype: 1")


@pytest.mark.parametrize(
    "data",
    [
        b"newer: 1",
        b"tensor_shape { dims {} }",
        b"dtype: 1 dtype: 3",
        b"dtype: [1]",
        b"int_val: [,]",
        b"int_val: [1,]",
        b"int_val: [1 2]",
        b"variant_val: [{}; {}]",
        b"tensor_shape { , }",
        b"tensor_shape {} tensor_shape {}",
    ],
)
def test_strict_refuses_what_protobufs_parser_does(data):
    tensor(data)
    with pytest.raises(text_format.ParseError):
        text_format.Parse(data, message_class("tensor", "TensorProto")())
    with pytest.raises(errors.DataLossError, match="line 1"):
        parse_text("tensor", "TensorProto", data, strict=True)


def test_strict_text_may_repeat_a_field_in_another_message():
    data = b"dtype: 1 variant_val { tensors { dtype: 2 } tensors: [{ dtype: 3 }, { dtype: 4 }] }"
    assert parse_text("tensor", "TensorProto", data, strict=True) == tensor(data)


def test_a_hex_escape_is_longer_in_a_spec_than_in_protobuf_text():
    assert (text.unescape(rb"\x041"), text.unescape(rb"\x041", long_hex=True)) == (b"\x041", b"A")
