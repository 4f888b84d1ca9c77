"""Splits a sampled completion into content, reasoning and tool calls."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from preferent.data.records import Message
from preferent.text.data.dropped_fields import DroppedFieldFinder
from preferent.text.data.escaping_tokenizer import EscapingTokenizer
from preferent.text.data.prefix_tree import TokenIds
from preferent.text.data.template import get_function, get_reasoning, make_call_message, make_tool_call
from preferent.text.data.tool_calls import ToolCallParser, derive_call_opening
from preferent.text.data.turn_format import MARKER, TurnFormat


class ParsedCompletion(NamedTuple):
    """`text` keeps the reasoning delimiters and has no terminator. `message` has separate fields."""

    text: str
    message: Message


class _PromptState(NamedTuple):
    is_chat: bool
    in_reasoning: bool
    is_continuation: bool


class CompletionParser:
    """Works on escaped text, so a delimiter that the model spells out in ordinary tokens stays content."""

    def __init__(
        self,
        tokenizer: Any,
        escaping_tokenizer: EscapingTokenizer,
        turn_format: TurnFormat,
        terminators: list[str],
        dropped_fields: DroppedFieldFinder,
        bare_strings: bool,
    ) -> None:
        self._tokenizer, self._escaping_tokenizer, self._format = tokenizer, escaping_tokenizer, turn_format
        self._terminators, self._dropped_fields = terminators, dropped_fields
        self._bare_strings = bare_strings
        self._call_parser = ToolCallParser.derive(turn_format, terminators)
        self._uses_response_template = not self._call_parser and getattr(tokenizer, "response_template", None)
        self._content_end = re.split("|".join(map(re.escape, terminators)), turn_format.turn_suffix)[0]

        delimiters = turn_format.reasoning_start + turn_format.reasoning_end + turn_format.content_start
        if self._call_parser:
            delimiters += self._call_parser.delimiters
        elif self._uses_response_template:
            delimiters += turn_format.probe_turn(
                make_call_message([make_tool_call("probe", {"key": "value"})])
            )
        self._stop_ids = set(tokenizer.convert_tokens_to_ids(terminators))
        self._delimiter_ids = set(
            tokenizer.convert_tokens_to_ids(escaping_tokenizer.reserved_pattern.findall(delimiters))
        )
        self._delimiter_ids -= self._stop_ids
        self._skipped_ids = escaping_tokenizer.reserved_ids - self._delimiter_ids

        # gpt-oss may open further channels, whose headers are not content.
        channel_headers = [escaping_tokenizer.reserved_pattern.pattern]
        if escaping_tokenizer.reserved_pattern.search(turn_format.content_start):
            any_channel = re.sub(r"(?<=>)\w+(?=<)", r"\\w+", re.escape(turn_format.content_start))
            channel_headers = [any_channel, re.escape(turn_format.reasoning_end), *channel_headers]
        self._markup = re.compile("|".join(channel_headers))
        self._last_prompt: tuple[bytes, _PromptState] | None = None

    def parse(
        self, prompt_ids: TokenIds, completion_ids: TokenIds, truncated: bool, stop: Sequence[str]
    ) -> ParsedCompletion:
        state, turn_format = self._get_prompt_state(prompt_ids), self._format
        text = self._decode_completion(np.asarray(completion_ids).tolist(), state.is_continuation)
        for stop_string in stop:
            text = text.partition(stop_string)[0]
        if not state.is_chat:
            return ParsedCompletion(
                self._escaping_tokenizer.unescape_special_tokens(text),
                {"role": "assistant", "content": self._strip_markup(text)},
            )

        message: Message = {"role": "assistant", "content": ""}
        inline = None
        if state.in_reasoning or not state.is_continuation:
            inline = turn_format.split_reasoning(text, state.in_reasoning)
        body = inline.content if inline else text
        if inline and (reasoning := self._strip_markup(inline.reasoning)):
            message["reasoning_content"] = (
                reasoning if state.is_continuation else reasoning.lstrip("\n") or "\n"
            )
        elif state.in_reasoning and truncated and body:
            # Without reasoning, truncated content after an open block would be read as the reasoning.
            message["reasoning_content"] = "\n"
        if truncated and self._is_partial_delimiter(body):
            body = ""
        body = self._extract_tool_calls(body, message)
        if not state.is_continuation:
            body = body.removeprefix(turn_format.content_start)
        message["content"] = self._strip_markup(body if truncated else body.removesuffix(self._content_end))

        if inline and not inline.start:
            text = turn_format.reasoning_start.lstrip() + text
        elif not inline and turn_format.content_start.strip():
            text = text.removeprefix(turn_format.content_start)
        return ParsedCompletion(self._escaping_tokenizer.unescape_special_tokens(text), message)

    @property
    def can_parse_calls(self) -> bool:
        return bool(self._call_parser or self._uses_response_template)

    def has_call_opening(self, text: str) -> bool:
        """Whether a completion's `text` begins a tool call outside its reasoning, even a malformed one."""
        inline = self._format.split_reasoning(text)
        return bool(self._call_opening.search(inline.content if inline else text))

    @cached_property
    def _call_opening(self) -> re.Pattern[str]:
        return derive_call_opening(self._format)

    def _get_prompt_state(self, prompt_ids: TokenIds) -> _PromptState:
        prompt_ids = np.asarray(prompt_ids, np.int32)
        # The completions of one group arrive one after another.
        cached = self._last_prompt
        if cached is None or cached[0] != prompt_ids.tobytes():
            state = self._parse_prompt_state(self._escaping_tokenizer.decode(prompt_ids.tolist()))
            self._last_prompt = cached = prompt_ids.tobytes(), state
        return cached[1]

    def _parse_prompt_state(self, prompt: str) -> _PromptState:
        turn_format = self._format
        _, header, turn = (
            prompt.rpartition(turn_format.header_end) if turn_format.header_end else ("", "", "")
        )
        if self._bare_strings and not header:
            return _PromptState(is_chat=False, in_reasoning=False, is_continuation=True)
        _, marker, reasoning = turn.rpartition(turn_format.start_marker)
        is_closed = turn_format.end_marker in reasoning or self._escaping_tokenizer.reserved_pattern.search(
            reasoning
        )
        # Without a prefilled completion, a prompt ends with the header or with a delimiter.
        remainder = reasoning if marker and not is_closed else MARKER.split(turn)[-1]
        return _PromptState(True, bool(marker) and not is_closed, bool(remainder.strip()))

    def _decode_completion(self, ids: list[int], is_continuation: bool) -> str:
        ids = [
            token_id
            for token_id in ids
            if token_id not in self._skipped_ids and token_id not in self._stop_ids
        ]
        text = self._escaping_tokenizer.decode(ids, keep_leading_space=is_continuation)
        if not self._escaping_tokenizer.reserved_pattern.search(text):
            return text
        segments: list[str] = []
        for is_delimiter, group in groupby(ids, self._delimiter_ids.__contains__):
            segment = self._escaping_tokenizer.decode(
                list(group), keep_leading_space=is_continuation or bool(segments)
            )
            segments.append(
                segment if is_delimiter else self._escaping_tokenizer.escape_special_tokens(segment)
            )
        return "".join(segments)

    def _is_partial_delimiter(self, text: str) -> bool:
        delimiters = self._format.reasoning_start, self._format.content_start
        return bool(self._escaping_tokenizer.reserved_pattern.match(text)) and any(
            item.startswith(text) for item in delimiters
        )

    def _extract_tool_calls(self, body: str, message: Message) -> str:
        """Move the calls in `body` into `message`, if the template can render them again."""
        if self._call_parser:
            calls, content = self._call_parser.parse(body)
        elif self._uses_response_template and MARKER.search(body):
            calls, content = self._apply_response_template(body, message)
        else:
            return body
        if calls:
            try:
                json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()
            except ValueError:  # No file could store NaN or an unpaired surrogate.
                return body
            candidate = make_call_message(calls) | {"content": self._strip_markup(content)}
            if self._dropped_fields.find_in_turn(candidate) != frozenset():
                return body
            message["tool_calls"] = self._escaping_tokenizer.unescape_nested(calls)
        return content

    def _apply_response_template(self, body: str, message: Message) -> tuple[list[dict[str, Any]], str]:
        """Use the tokenizer's own schema for a syntax that the probes did not reveal."""
        try:
            parsed = self._tokenizer.parse_response(body + self._terminators[0], prefix=self._format.header)
            functions = [get_function(call) for call in parsed.get("tool_calls") or ()]
            calls = [make_tool_call(function["name"], function["arguments"]) for function in functions]
        except ValueError, TypeError, LookupError, AttributeError:
            return [], body
        reasoning = "" if get_reasoning(message) else get_reasoning(parsed)
        if reasoning:
            message["reasoning_content"] = self._strip_markup(reasoning)
        return calls, (parsed.get("content") or "") if calls or reasoning else body

    def _strip_markup(self, text: str) -> str:
        return self._escaping_tokenizer.unescape_special_tokens(self._markup.sub("", text))
