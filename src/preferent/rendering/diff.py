"""Marks where two completions differ."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from markupsafe import Markup

from preferent.data.records import Text
from preferent.rendering.elements import build_element
from preferent.rendering.markdown import render_raw
from preferent.rendering.messages import format_plain_text

# Scripts from U+2E80 on, such as Chinese, have no spaces between words, so each character is a token.
_TOKEN = re.compile(r"[^\W\u2e80-\U0010ffff]+|\s+|.")
# Above this product of two lengths, matching ignores the most frequent tokens, which take quadratic time.
_MAX_EXACT_SIZE = 250_000
_MAX_TOKEN_COUNT = 20_000
_MIN_MATCH_CHARACTERS = 4


def render_diff(first: Text, second: Text) -> list[Markup]:
    """Return the raw text of both completions, with `<mark>` around the spans that only one has."""
    sides: list[list[str]] = [[], []]
    for is_equal, spans in _iterate_spans(format_plain_text(first), format_plain_text(second)):
        for elements, span in zip(sides, spans, strict=True):
            elements.append(span if is_equal or not span else build_element("mark", span))
    return [render_raw(*elements, class_name="diff") for elements in sides]


def _iterate_spans(first: str, second: str) -> Iterator[tuple[bool, tuple[str, str]]]:
    """Match lines, and then the words of the lines that differ. Yield whether each pair of spans is equal."""
    for is_equal, spans in _match_sequences(
        first.splitlines(keepends=True), second.splitlines(keepends=True)
    ):
        first_tokens, second_tokens = map(_TOKEN.findall, spans)
        if is_equal or max(len(first_tokens), len(second_tokens)) > _MAX_TOKEN_COUNT:
            yield is_equal, spans
        else:
            yield from _match_sequences(first_tokens, second_tokens)


def _match_sequences(first: list[str], second: list[str]) -> Iterator[tuple[bool, tuple[str, str]]]:
    """A short match between two differences is a coincidence, and becomes part of one difference."""
    matcher = SequenceMatcher(None, first, second, autojunk=len(first) * len(second) > _MAX_EXACT_SIZE)
    first_index = second_index = 0
    for first_start, second_start, size in matcher.get_matching_blocks():
        match = "".join(first[first_start : first_start + size])
        is_inside = first_start + second_start > 0 and first_start + size < len(first)
        if is_inside and len(match.strip()) < _MIN_MATCH_CHARACTERS:
            continue
        yield False, ("".join(first[first_index:first_start]), "".join(second[second_index:second_start]))
        yield True, (match, match)
        first_index, second_index = first_start + size, second_start + size
