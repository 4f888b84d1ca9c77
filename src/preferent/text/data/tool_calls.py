"""Parses tool calls in the syntax in which the chat template renders them, derived from probe calls."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from preferent.text.data.template import (
    PROBE_ASSISTANT_MESSAGE,
    REASONING_PROBE,
    get_function,
    make_call_message,
    make_tool_call,
    replace_reasoning,
)
from preferent.text.data.turn_format import MARKER, TurnFormat

_NAMES, _IDS = ("zqname0qz", "zqname1qz"), ("zqid00000", "zqid00001")
# In sorted order, since some templates sort the keys. The last value is a string.
_ARGUMENTS = {"zqkey0qz": "zqvalue0qz", "zqkey1qz": 7357, "zqkey2qz": "zqvalue2qz"}
_PROBE_STRING = re.compile(r"zq(?:key|value)\dqz|7357")
_ID_FIELD = re.compile(r',\s*"id":\s*"zqid0000\d"')
_NAME_PATTERN = r"[\w.\-]+"
# gpt-oss is trained to write the recipient after the channel, and its template writes it before.
_HARMONY_RECIPIENT = re.compile(
    r"(<\|channel\|>commentary)\s*(to=[\w.\-]+)\s*(?:<\|constrain\|>)?\s*(?:json)?(?=<\|message\|>)"
)

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}

type ArgumentParser = Callable[[str], Any]
# Returns the calls in a match of the syntax's pattern, or raises ValueError.
type MatchParser = Callable[[re.Match[str]], list[tuple[str, Any]]]


class ToolCallParser:
    """`delimiters` is the probe rendering, which contains every token that the syntax uses."""

    def __init__(self, pattern: re.Pattern[str], parse_match: MatchParser, delimiters: str) -> None:
        self._pattern, self._parse_match, self.delimiters = pattern, parse_match, delimiters

    @classmethod
    def derive(cls, turn_format: TurnFormat, terminators: list[str]) -> ToolCallParser | None:
        """Return a parser that recovers the probe calls, or None if the syntax is unknown or absent."""
        calls = [
            make_tool_call(name, _ARGUMENTS, call_id) for name, call_id in zip(_NAMES, _IDS, strict=True)
        ]
        texts = [turn_format.probe_turn(make_call_message(calls[:count])) for count in (2, 1)]
        terminator = re.compile("|".join(map(re.escape, terminators)))
        texts = [terminator.split(turn_format.split_empty_block(text)[1])[0] for text in texts]
        single_call_end = _PROBE_STRING.split(texts[1])[-1]
        for call_count, text in zip((2, 1), texts, strict=True):
            # The literal text before each of the six probe strings of each call, and after the last.
            literals = _PROBE_STRING.split(text)
            if len(literals) != 6 * call_count + 1:
                continue
            if syntax := _derive_python_syntax(literals) or _derive_syntax(literals, single_call_end):
                parser = cls(*syntax, text)
                if list(map(get_function, parser.parse(text)[0])) == list(
                    map(get_function, calls[:call_count])
                ):
                    return parser
        return None

    def parse(self, text: str) -> tuple[list[dict[str, Any]], str]:
        """Return the calls in `text` and the text outside them. One malformed call leaves `text` unparsed."""
        normalized = _HARMONY_RECIPIENT.sub(r" \2\1 json", text)
        calls: list[dict[str, Any]] = []
        for match in self._pattern.finditer(normalized):
            try:
                functions = self._parse_match(match)
            except ValueError, RecursionError:
                return [], text
            # A template that renders call ids rejects a call without one.
            call_ids = [value or "" for name, value in match.groupdict().items() if name.startswith("id")]
            call_id = (max(call_ids) or f"call{len(calls):05d}") if call_ids else None
            for name, arguments in functions:
                if not isinstance(arguments, dict):
                    return [], text
                calls.append(make_tool_call(name, arguments, call_id))
        return (calls, self._pattern.sub("", normalized).strip()) if calls else ([], text)


def derive_call_opening(turn_format: TurnFormat) -> re.Pattern[str]:
    """Return a pattern for the text that starts a call, and that no other turn has."""
    message = make_call_message([make_tool_call(_NAMES[0], _ARGUMENTS, _IDS[0])])
    before_arguments = _PROBE_STRING.split(turn_format.split_empty_block(turn_format.probe_turn(message))[1])[
        0
    ]
    other_turn = turn_format.header + turn_format.probe_turn(
        replace_reasoning(PROBE_ASSISTANT_MESSAGE, REASONING_PROBE)
    )
    for marker in MARKER.findall(before_arguments):
        if marker not in other_turn and _NAMES[0] not in marker:
            return re.compile(re.escape(marker))
    opening = before_arguments.partition(_NAMES[0])[0].strip().partition("\n")[0]
    if opening.startswith(("{", "[")):
        # Any JSON answer may have a name, so only one with arguments counts.
        return re.compile(rf'\A\s*{_make_pattern(opening)}.*"(?:parameters|arguments)"', re.DOTALL)
    return re.compile(_make_pattern(opening) or "(?!)")


def _derive_python_syntax(literals: list[str]) -> tuple[re.Pattern[str], MatchParser] | None:
    """Calls such as `name(key="value")` between two markers, in a list or on separate lines."""
    start, end = MARKER.match(literals[0].lstrip()), MARKER.search(literals[-1])
    if not (start and end and literals[0].endswith(f"{_NAMES[0]}(")):
        return None
    return re.compile(f"{re.escape(start[0])}(.*?){re.escape(end[0])}", re.DOTALL), _parse_python_calls


def _parse_python_calls(match: re.Match[str]) -> list[tuple[str, Any]]:
    """The text is only parsed, and each argument must be a literal."""
    try:
        with warnings.catch_warnings(action="ignore"):  # An invalid escape sequence is kept as it is.
            statements = ast.parse(match[1].strip()).body
        expressions = [statement.value for statement in statements]  # type: ignore[attr-defined]
        calls: list[Any] = [
            call for node in expressions for call in (node.elts if isinstance(node, ast.List) else [node])
        ]
        functions = [
            (
                ast.unparse(call.func),
                {keyword.arg: _evaluate_literal(keyword.value) for keyword in call.keywords},
            )
            for call in calls
        ]
    except (SyntaxError, AttributeError, TypeError, MemoryError) as error:
        raise ValueError("not a list of calls") from error
    if any(call.args or not all(keyword.arg for keyword in call.keywords) for call in calls):
        raise ValueError("an argument without a name")
    if not functions or not all(re.fullmatch(_NAME_PATTERN, name) for name, _ in functions):
        raise ValueError("no function name")
    return functions


class _JSONConstantReplacer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _evaluate_literal(node: ast.expr) -> Any:
    """Return a Python or JSON literal as a JSON value."""
    return json.loads(json.dumps(ast.literal_eval(_JSONConstantReplacer().visit(node))))


def _derive_syntax(literals: list[str], single_call_end: str) -> tuple[re.Pattern[str], MatchParser] | None:
    before_key, before_string, after_string, before_number = literals[:4]
    if before_key.endswith('{"'):
        arguments_start, arguments_end, arguments_pattern = '{"', after_string[:1] + "}", r"\{.*?\}"
        parse_arguments: ArgumentParser = json.loads
    elif before_key.endswith("{") and before_string.startswith(":"):
        quote = before_string[1:]
        arguments_start, arguments_end, arguments_pattern = "{", quote + "}", r"\{.*?\}"
        parse_arguments = partial(_parse_unquoted_keys, quote=quote)
    elif after_string.count("<") > 1:
        arguments_start = after_string[after_string.rindex("<") :]
        arguments_end, arguments_pattern = after_string.removesuffix(arguments_start).rstrip(), ".*?"
        separators = "|".join(map(_make_value_delimiter_pattern, (before_string, before_number)))
        parameter = re.compile(
            rf"\s*{re.escape(arguments_start)}(?P<key>[^<>\"\n]+)(?P<separator>{separators})"
            rf"(?P<value>.*?){_make_value_delimiter_pattern(arguments_end)}\s*",
            re.DOTALL,
        )
        string_separator = before_string if before_string != before_number else None
        parse_arguments = partial(
            _parse_tagged_values, parameter=parameter, string_separator=string_separator
        )
    else:
        return None

    call_start, name, after_name = before_key.removesuffix(arguments_start).partition(_NAMES[0])
    if not name or not call_start.strip():
        return None
    starts, ends = [_make_pattern(call_start)], []
    if len(literals) > 7:
        between_calls = literals[6].removeprefix(arguments_end).partition(_NAMES[1])[0]
        starts.append(_make_pattern(between_calls))
        ends.append(f"(?={_make_pattern(between_calls, 'id0')})")
    for index, literal in enumerate([literals[-1], single_call_end], 1):
        last_end = literal.removeprefix(arguments_end)
        # Where nothing closes the last call, or only braces do, the completion ends with it.
        ends.append(_make_pattern(last_end, f"id{index}") + ("" if last_end.strip("}] \n") else r"\s*\Z"))
    pattern = (
        rf"(?:{'|'.join(starts)})(?P<name>{_NAME_PATTERN})\s*{_make_pattern(after_name)}"
        rf"(?P<arguments>{arguments_pattern})\s*(?:{'|'.join(ends)})"
    )
    return re.compile(pattern, re.DOTALL), lambda match: [
        (match["name"], parse_arguments(match["arguments"]))
    ]


def _make_pattern(literal: str, id_group: str | None = None) -> str:
    """Match `literal` with any whitespace, any repeated function name, and any or no call id."""
    call_id = rf"(?P<{id_group}>\w+)" if id_group else r"\w+"
    parts = [
        r"\s*".join(map(re.escape, re.split(r"\s+", part.lstrip()))) for part in _ID_FIELD.split(literal)
    ]
    pattern = rf'(?:,\s*"id":\s*"{call_id}")?'.join(parts)
    for name in _NAMES:
        pattern = pattern.replace(name, _NAME_PATTERN)
    return pattern


def _make_value_delimiter_pattern(literal: str) -> str:
    """Match `literal` with optional line breaks, and leave any other whitespace to the value."""
    return r"\n?".join(map(re.escape, literal.split("\n")))


def _parse_unquoted_keys(text: str, quote: str) -> Any:
    """Parse JSON with bare keys and with strings between two `quote` tokens."""
    parts = text.split(quote)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (
        re.sub(r"(?<=[{,])\s*([^\s{}\[\]:,\"][^{}\[\]:,]*):", r'"\1":', part) for part in parts[::2]
    )
    return json.loads("".join(parts))


def _parse_tagged_values(
    text: str, parameter: re.Pattern[str], string_separator: str | None
) -> dict[str, Any]:
    if parameter.sub("", text).strip():
        raise ValueError("text outside a parameter")
    return {
        match["key"]: match["value"]
        if match["separator"] == string_separator
        else _parse_value(match["value"])
        for match in parameter.finditer(text)
    }


def _parse_value(text: str) -> Any:
    """Convert an unquoted value if the result is rendered as the same text, so "007" stays a string."""
    try:
        value = json.loads(text)
        if isinstance(value, dict | list) or (not isinstance(value, str) and json.dumps(value) == text):
            return value
    except ValueError:
        # Some templates write a value as Python does.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            if text in ("True", "False", "None") or (text[:1] in "[{" and "\\" not in text):
                value = ast.literal_eval(text)
                return value if str(value) == text and json.loads(json.dumps(value)) == value else text
    return text
