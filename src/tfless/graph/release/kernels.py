"""Nodes that fit their op's definition, and still lack a kernel, a device or a shape."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tfless.graph.release.loaders import Reading
from tfless.graph.release.lookup import Lookup
from tfless.graph.release.problems import (
    FAILS_WHEN_RUN,
    NEEDS_DEVICE,
    PYTHON,
    Findings,
    Problem,
    Site,
    before,
)
from tfless.proto.schema import Message

FIRST_WITH_NCHW_BATCH_NORM = "2.1"
FIRST_WITH_GROUPED_CONVOLUTION = "2.5"
FIRST_TO_READ_HANDLE_DATA = "2.9"
BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")

_is_on_every_machine = re.compile(
    r"(/job:localhost)?(/replica:0)?(/task:0)?(/(device:)?cpu(:[0*])?)?", re.IGNORECASE
).fullmatch


def check_kernels(
    body: Lookup, nodes: Sequence[Message], readings: Sequence[Reading], found: Findings
) -> None:
    function = None if body.function is None else body.function.signature.name
    sites: dict[tuple[Problem, tuple[str, ...] | None], list[Site]] = {}
    for node in nodes:
        if node.device and not _is_on_every_machine(node.device):
            sites.setdefault((_pinned(node.device), None), []).append(Site(node.name, function))
        if gap := _kernel_gap(node, body):
            what, first = gap
            message = f"there is no CPU kernel for {what} before {first}."
            problem = Problem("kernel", message, FAILS_WHEN_RUN, op=node.op)
            sites.setdefault((problem, before(first)), []).append(Site(node.name, function))
        elif node.op == "ResourceGatherNd":
            _check_gather(node, body, readings, found)
    for (problem, releases), where in sites.items():
        for reading in readings:
            found.add(problem._replace(loaders=reading.loaders), reading.among(releases), where)


def _check_gather(node: Message, body: Lookup, readings: Sequence[Reading], found: Findings) -> None:
    """Python's loader takes a variable's shape from the function's argument, or else that of its handle."""
    if body.function is None or len(node.input) < 2 or body.shape(node.input[0]) != ():
        return
    signature, indices = body.function.signature, body.shape(node.input[1])
    handle = next((arg for arg in signature.input_arg if arg.name == node.input[0]), None)
    if handle is None or not indices or not indices[-1]:
        return
    message = "the loader takes the variable of a ResourceGatherNd for a scalar, and refuses its indices."
    releases = before(FIRST_TO_READ_HANDLE_DATA) if handle.handle_data else None
    for reading in readings:
        if reading.loaders == (PYTHON,):
            reading.report(
                found, Problem("shape", message, op=node.op), releases, [Site(node.name, signature.name)]
            )


def _pinned(device: str) -> Problem:
    message = (
        f"it is pinned to the device {device!r}. Where there is none, a session refuses the graph unless it "
        "allows soft placement."
    )
    return Problem("device", message, NEEDS_DEVICE)


def _kernel_gap(node: Message, body: Lookup) -> tuple[str, str] | None:
    """What early releases cannot run, and the first that can."""
    op = node.op
    if op in BATCH_NORMS and _is_channels_first(node):
        return f"{op} in the NCHW format", FIRST_WITH_NCHW_BATCH_NORM
    if op == "Conv2D" and _is_grouped(node, body):
        return "a grouped Conv2D", FIRST_WITH_GROUPED_CONVOLUTION
    return None


def _is_channels_first(node: Message) -> bool:
    return "data_format" in node.attr and node.attr["data_format"].s == b"NCHW"


def _is_grouped(node: Message, body: Lookup) -> bool:
    if len(node.input) < 2:
        return False
    image, kernel = body.shape(node.input[0]), body.shape(node.input[1])
    if image is None or kernel is None or len(image) != 4 or len(kernel) != 4:
        return False
    channels = image[1] if _is_channels_first(node) else image[3]
    return channels is not None and kernel[2] is not None and channels > kernel[2]
