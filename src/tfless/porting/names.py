"""Comparing the names of two frameworks' layers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

_WORD = re.compile(r"[^\W\d_]+|\d+")
_STEP = re.compile(r"[/.]")
_NUMBER = re.compile(r"\d+\.?")


def words(name: str) -> list[str]:
    return _WORD.findall(name.lower())


def steps(name: str) -> list[str]:
    return _STEP.split(name)


def plain_form(parts: Sequence[str]) -> str:
    """Words without separators, but for a dot after each number, as conv1_1 is not conv11."""
    return "".join(f"{word}." if word.isdecimal() else word for word in parts)


def natural_order(name: str) -> list[list[tuple[int, str]]]:
    """A sort key that puts dense before dense_2, and that before dense_10."""
    return [[(len(word) if word.isdecimal() else 0, word) for word in words(step)] for step in steps(name)]


def common_prefix(names: Iterable[str]) -> list[str]:
    return _shared_start([words(name) for name in names])


def _shared_start(sequences: Sequence[Sequence[str]]) -> list[str]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def short_forms(name: str, prefix: Sequence[str]) -> list[str]:
    """The name, and the name without some or all of `prefix`. A number alone is no name, so none leads."""
    parts = words(name)
    shared = len(_shared_start([parts, prefix]))
    cuts = [cut for cut in range(1, min(shared + 1, len(parts))) if not parts[cut].isdecimal()]
    return [plain_form(parts[cut:]) for cut in (0, *cuts)]


def endings(name: str) -> list[str]:
    """The name without its first step, without its first two, and so on."""
    parts = steps(name)
    forms = [plain_form(words("/".join(parts[cut:]))) for cut in range(1, len(parts))]
    return [form for form in forms if form[:1].isalpha()]


def renumbered(ours: Iterable[str], theirs: Iterable[str]) -> set[str]:
    """The plain forms that both sides have, but that count from another start.

    Keras numbers dense, dense_1, dense_2 where a person writes dense1, dense2, dense3. Equal names there are
    different layers.
    """
    doubtful = set()
    left, right = _families(ours), _families(theirs)
    for stem in left.keys() & right.keys():
        shared = set(left[stem]) & set(right[stem])
        is_shifted = len(left[stem]) == len(right[stem]) and any(
            one != other and one in shared for one, other in zip(left[stem], right[stem], strict=True)
        )
        starts = {left[stem][0], right[stem][0]}
        numbers = {"".join(_NUMBER.findall(form)) or "0." for form in starts}
        if is_shifted or numbers == {"0.", "1."}:
            doubtful |= shared
    return doubtful


def _families(forms: Iterable[str]) -> dict[str, list[str]]:
    """The names that differ only in their numbers, in order."""
    families = defaultdict(list)
    for form in sorted(set(forms), key=lambda form: [(len(it), it) for it in _NUMBER.findall(form)]):
        families[_NUMBER.sub("", form)].append(form)
    return families
