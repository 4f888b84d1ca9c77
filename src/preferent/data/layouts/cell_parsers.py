"""Parses one cell as a string, a number, a boolean or a list."""

import ast
import datetime
import decimal
import json
import math
import os
import re
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

from preferent.data import images
from preferent.data.errors import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, RowError, quote_value

_MISSING_VALUE = "the value is missing. Fill it in, or remove the row."
_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_POSITIVE_LABELS = {"true", "1", "yes", "y", "good", "desirable", "positive", "up", "thumbsup", "👍"}
_NEGATIVE_LABELS = {
    "false",
    "0",
    "-1",
    "no",
    "n",
    "bad",
    "undesirable",
    "negative",
    "down",
    "thumbsdown",
    "👎",
}
_FLAGS = {
    **dict.fromkeys(["true", "1", "yes", "y", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["false", "0", "no", "n", "falsch", "faux", "falso"], False),
}


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def parse_string(value: Any) -> str:
    """Return a string unchanged, and a number or a boolean as JSON text."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if value is None:
        raise RowError(_MISSING_VALUE)
    raise RowError(f"{quote_value(value)} is neither text nor a list of messages with `role` and `content`.")


def normalize_label(value: Any) -> str:
    """Lowercase a label, remove its spaces and separators, and write 1.0 as 1."""
    text = re.sub(r"[\s_]|(?<=[a-z])-", "", str(value).lower())
    return re.sub(r"^\+?(-?\d+)([.,]0+)?$", r"\1", text)


def parse_number(value: Any) -> float:
    """Parse a finite number, which as text may have a decimal comma or a percent sign."""
    if isinstance(value, str):
        text = value.strip().replace("\N{MINUS SIGN}", "-")
        digits = text.removesuffix("%").rstrip()
        if _THOUSANDS_OR_DECIMALS.fullmatch(digits):
            raise RowError(
                f"the comma in {quote_value(value)} may mark thousands or decimals. Use a point or none."
            )
        if _NUMBER.fullmatch(digits):
            value = float(digits.replace(",", ".")) / (1 if digits == text else 100)
    if isinstance(value, int | float) and abs(value) < 1e300:
        return float(value)
    raise RowError(f"{quote_value(value)} is not a number. Write one such as 0.8.")


def parse_probability(value: Any) -> float:
    if 0 <= (probability := parse_number(value)) <= 1:
        return probability
    raise RowError(f"{quote_value(value)} is not a probability. Give P(`chosen` is better), from 0 to 1.")


def parse_vote_count(value: Any) -> float:
    """Parse a number of votes, or a boolean as 0 or 1."""
    if (label := normalize_label(value)) in _POSITIVE_LABELS or (label in _NEGATIVE_LABELS and label != "-1"):
        return float(label in _POSITIVE_LABELS)
    if (vote_count := parse_number(value)) < 0:
        raise RowError(f"{quote_value(value)} is not a number of votes. Write 0 or more.")
    return vote_count


def parse_flag(value: Any) -> bool | None:
    """Parse a boolean in any common spelling. Return None for any other value."""
    if value is None or isinstance(value, bool):
        return value
    return _FLAGS.get(normalize_label(value)) if isinstance(value, str | int | float) else None


def parse_binary_label(value: Any) -> bool:
    """Return True for a label that means good, and False for one that means bad."""
    if (label := normalize_label(value)) in _POSITIVE_LABELS or label in _NEGATIVE_LABELS:
        return label in _POSITIVE_LABELS
    raise RowError(
        f"{quote_value(value)} is neither good nor bad. Write true or false; if the column holds ratings, "
        "pass --columns score=COLUMN, and if it is not a label, pass --columns label=."
    )


def decode_structure(value: Any) -> Any:
    """Decode JSON text, or a Python literal as pandas writes it. Other types are returned unchanged."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, _parse_python_literal):
        try:
            return convert_to_json_types(parse(value.strip()))
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
    raise RowError(f"{quote_value(value)} cannot be read as a list. Write it as JSON.")


def _parse_python_literal(text: str) -> Any:
    """Accept only the output of `repr`: NumPy's ['a' 'b'] would evaluate to one concatenated string."""
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text)
    if "".join(text.split()) not in "".join(repr(value).split()):
        raise ValueError(text)
    return value


def parse_list(value: Any) -> list[Any]:
    if isinstance(items := decode_structure(value), list):
        return items
    raise RowError(
        _MISSING_VALUE if value is None else f"{quote_value(value)} is not a list. Write it as a JSON list."
    )


def convert_to_json_types(row: Any) -> Any:
    """Copy `row` into JSON types, and raise if it exceeds the limits. NaN becomes None, as in pandas.

    Bytes and PIL images become image parts.
    """
    remaining_characters = MAX_ROW_CHARACTERS

    def convert_value(value: Any, depth: int) -> Any:
        nonlocal remaining_characters
        remaining_characters -= len(value) + 1 if isinstance(value, str) else 1
        if remaining_characters < 0 or depth > MAX_DEPTH:
            raise RowError(TOO_LARGE if remaining_characters < 0 else TOO_DEEP)
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            if math.isfinite(value):
                return value
            return None if math.isnan(value) else str(value)
        if isinstance(value, list | tuple):
            return [convert_value(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {str(key): convert_value(item, depth + 1) for key, item in value.items()}
        if isinstance(
            value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID
        ):
            return str(value)
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, bytes | bytearray):
            return images.register_bytes(bytes(value)).to_part()
        if hasattr(value, "getexif"):
            return images.register_pil_image(value).to_part()
        if hasattr(value, "tolist"):
            return convert_value(value.tolist(), depth + 1)
        raise RowError(f"a value of type {type(value).__name__} is not text or a number. Remove its column.")

    return convert_value(row, 0)
