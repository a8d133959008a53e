"""Mutations that keep a message's lengths right. Changing bytes alone seldom makes a number much larger."""

import random
import re
from contextlib import suppress

import atheris

from builders import varint
from repair import SEPARATOR, varints

EDGES = [
    *range(36),
    *((1 << bits) + step for bits in (7, 16, 31, 32, 40, 60, 62, 63, 64) for step in (-1, 0)),
]


def mutate(data, most, seed):
    rng = random.Random(seed)
    if rng.random() < 0.4:
        return atheris.Mutate(data, most)
    parts = data.split(SEPARATOR)
    at = rng.randrange(len(parts))
    parts[at] = _message(parts[at], rng)
    return SEPARATOR.join(parts)[:most]


def _message(data, rng):
    """Change, drop or repeat one field, at any depth."""
    if not (fields := _fields(data)):
        return _leaf(data, rng)
    (at,) = rng.choices(range(len(fields)), [(len(payload) + 4) ** 0.5 for _, payload in fields])
    tag, payload = fields[at]
    if rng.random() < 0.15:
        fields[at : at + 1] = rng.choice(
            [[], [fields[at]] * 2, [(rng.randint(1, 20) << 3 | tag & 7, payload)]]
        )
    elif tag & 7 == 0:
        fields[at] = tag, varint(rng.choice(EDGES) % 2**64)
    else:
        fields[at] = tag, _message(payload, rng) if tag & 7 == 2 else rng.randbytes(len(payload))
    return b"".join(varint(tag) + varint(len(value)) * (tag & 7 == 2) + value for tag, value in fields)


def _leaf(data, rng):
    """Text gets another number, a packed list another varint, and anything may get other bytes."""
    numbers = list(re.finditer(rb"\d+", data))
    if numbers and rng.random() < 0.7:
        start, end = rng.choice(numbers).span()
        return data[:start] + b"%d" % (rng.choice(EDGES) * rng.choice([1, 1, 1, -1])) + data[end:]
    if rng.random() < 0.4:
        at = rng.randint(0, len(data))
        return data[:at] + varint(rng.choice(EDGES) % 2**64) + data[at + 1 :]
    return atheris.Mutate(data or b"\0", len(data) + 16)


def _fields(data):
    """Each tag and payload, or None if this is not a message."""
    fields, end = [], 0
    with suppress(IndexError, KeyError):
        while end < len(data):
            (tag,), start = varints(data, end, 1)
            if tag & 7 in (0, 2):
                (number,), end = varints(data, start, 1)
                start, end = (end, end + number) if tag & 7 else (start, end)
            else:
                end = start + {1: 8, 5: 4}[tag & 7]
            if not 8 <= tag < 1 << 16:
                return None
            fields.append((tag, data[start:end]))
        return fields if end == len(data) else None
    return None
