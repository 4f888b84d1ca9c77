"""Applies a tokenizer's chat template with one date, in the message dialect that the template reads."""

import datetime
import json
import re
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from preferent.common.formatting import format_count
from preferent.data.records import Message
from preferent.text.data.image_markers import has_markers, make_marker, replace_markers, split_at_markers
from preferent.text.data.image_tokens import ImageTokenizer

# Alphanumeric, so that `tojson`, `trim` and `lower` leave them unchanged.
USER_PROBE, CONTENT_PROBE, REASONING_PROBE = "zquser0qz", "zqcontent0qz", "zqreasoning0qz"
PROBE_USER_MESSAGE: Message = {"role": "user", "content": USER_PROBE}
PROBE_ASSISTANT_MESSAGE: Message = {"role": "assistant", "content": CONTENT_PROBE}

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The name of a tool message that reports a call which could not be parsed, and so follows no call.
MALFORMED_CALL_NAME = "malformed_call"

# For models without a chat template. Each completion ends with EOS, so that a trained model learns to stop.
_PLAIN_TURNS = (
    "{% for message in messages %}{{ message.role | capitalize }}: "
    "{{ (message.content or '').removeprefix(' ') }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}END{% endif %}"
    "{% if not loop.last or add_generation_prompt %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PLAIN_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"

_DATE_DIRECTIVE = re.compile(r"%-?[aAbBcdeDFHIjmMpSTxXyYzZ]")


class RenderError(Exception):
    """A row cannot be rendered without loss. The message is the cause, and the caller adds the location."""


class TemplateInputs(NamedTuple):
    """What a row passes to the chat template beside its messages."""

    tools: list[dict[str, Any]] | None = None
    kwargs: Mapping[str, Any] | None = None


class ChatTemplate:
    """`source` is Jinja text, or transformers' mapping from template names to Jinja text.

    With `images`, the markers in a message reach the template as image parts, and are restored in its output.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str | dict[str, str],
        kwargs: Mapping[str, Any],
        date: datetime.date,
        images: ImageTokenizer | None = None,
    ) -> None:
        self._tokenizer, self._kwargs, self._images = tokenizer, dict(kwargs), images
        sources = source if isinstance(source, dict) else {"default": source}
        self._sources = {name: _pin_date(text, date) for name, text in sources.items()}
        self.text = "\n".join(sources.values())

        self._content_as_parts = self._arguments_as_json = self._calls_in_content = False
        if USER_PROBE not in self.probe([PROBE_USER_MESSAGE]):
            self._content_as_parts = True
            self._content_as_parts = USER_PROBE in self.probe([PROBE_USER_MESSAGE])
        if not self._renders_tool_calls():
            self._arguments_as_json = True
            self._arguments_as_json = self._renders_tool_calls()
            # SmolLM3 describes this syntax in its system prompt, and expects it in `content`.
            self._calls_in_content = not self._arguments_as_json and "<tool_call>" in self.text

    def render(
        self,
        messages: list[Message],
        inputs: TemplateInputs | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        if self._images and any(has_markers(message.get("content") or "") for message in messages):
            return self._render_with_images(self._images, messages, inputs, add_generation_prompt)
        return self._apply_template(messages, inputs, add_generation_prompt)

    def _render_with_images(
        self,
        images: ImageTokenizer,
        messages: list[Message],
        inputs: TemplateInputs | None,
        add_generation_prompt: bool,
    ) -> str:
        markers: list[str] = []

        def convert_markers(message: Message) -> Message:
            segments = split_at_markers(message.get("content") or "")
            if len(segments) == 1:
                return message
            markers.extend(make_marker(item) for item in segments if not isinstance(item, str))
            if not self._renders_image_parts:
                return message | {
                    "content": replace_markers(message["content"], images.delimited_placeholder)
                }
            parts = [
                {"type": "text", "text": item} if isinstance(item, str) else {"type": "image"}
                for item in segments
                if item
            ]
            return message | {"content": parts}

        text = self._apply_template(list(map(convert_markers, messages)), inputs, add_generation_prompt)
        segments = text.split(images.placeholder)
        if len(segments) != len(markers) + 1:
            raise RenderError(
                f"the chat template writes {images.placeholder} {len(segments) - 1} times, for "
                f"{format_count(len(markers), 'image')}"
            )
        return "".join(segment + marker for segment, marker in zip(segments, [*markers, ""], strict=True))

    @cached_property
    def _renders_image_parts(self) -> bool:
        """A template for text alone gets the placeholder inside the content instead."""
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": USER_PROBE}]}
        try:
            return self._images is not None and self._images.placeholder in self._apply_template(
                [message], None, False
            )
        except RenderError:
            return False

    def _apply_template(
        self, messages: list[Message], inputs: TemplateInputs | None, add_generation_prompt: bool
    ) -> str:
        tools, kwargs = inputs or TemplateInputs()
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RenderError(f"none of the chat templates {', '.join(self._sources)} is named default")
        if any(map(_reports_malformed_call, messages)) and not self._renders_result_without_call:
            messages = [
                {"role": "user", "content": message["content"]}
                if _reports_malformed_call(message)
                else message
                for message in messages
            ]
        if self._content_as_parts or self._arguments_as_json or self._calls_in_content:
            messages = [self._convert_message(message) for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._sources[name],
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **({**self._kwargs, **kwargs} if kwargs else self._kwargs),
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise RenderError(f"the chat template rejects this conversation: {error}") from error

    def probe(
        self,
        messages: list[Message],
        inputs: TemplateInputs | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        """Like `render`, but returns an empty string if the template rejects `messages`."""
        try:
            return self.render(messages, inputs, add_generation_prompt)
        except RenderError:
            return ""

    @cached_property
    def _renders_result_without_call(self) -> bool:
        result = {"role": "tool", "name": "probe", "content": REASONING_PROBE}
        return REASONING_PROBE in self.probe([PROBE_USER_MESSAGE, PROBE_ASSISTANT_MESSAGE, result])

    def _renders_tool_calls(self) -> bool:
        message = make_call_message([make_tool_call("probe", {"key": CONTENT_PROBE}, "zqid00000")])
        return CONTENT_PROBE in self.probe([PROBE_USER_MESSAGE, message])

    def _convert_message(self, message: Message) -> Message:
        message = dict(message)
        if self._arguments_as_json and message.get("tool_calls"):
            message["tool_calls"] = [_serialize_arguments(call) for call in message["tool_calls"]]
        if self._calls_in_content and message.get("tool_calls"):
            functions = [get_function(call) for call in message.pop("tool_calls")]
            blocks = [
                f"<tool_call>\n{json.dumps(item, ensure_ascii=False)}\n</tool_call>" for item in functions
            ]
            message["content"] = "\n".join(filter(None, [message.get("content"), *blocks]))
        if self._content_as_parts and not isinstance(message.get("content"), list):
            message["content"] = [{"type": "text", "text": message.get("content") or ""}]
        return message


def make_plain_template(is_causal: bool, special_prefix: str, special_suffix: str) -> str:
    """`special_prefix` and `special_suffix` are the tokens that the tokenizer puts around a text."""
    turns = _PLAIN_TURNS.replace("END", "{{ eos_token }}" if is_causal else "")
    suffix_source = "" if is_causal else f"{{{{ {special_suffix!r} }}}}"
    return f"{{{{ {special_prefix!r} }}}}{_PLAIN_TOOLS}{turns}{suffix_source}"


def get_reasoning(message: Message) -> str:
    return message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or ""


def replace_reasoning(message: Message, reasoning: str) -> Message:
    """Copy `message` with `reasoning` under every key that templates read, or under none if it is empty."""
    fields = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return fields | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else fields


def get_function(call: dict[str, Any]) -> dict[str, Any]:
    """The `name` and `arguments` of a tool call, or the schema of a tool, with or without its wrapper."""
    return call.get("function", call)


def make_tool_call(name: str, arguments: Any, call_id: str | None = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id} | call if call_id else call


def make_call_message(calls: list[dict[str, Any]]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _reports_malformed_call(message: Message) -> bool:
    return message["role"] == "tool" and message.get("name") == MALFORMED_CALL_NAME


def _serialize_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = get_function(call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return make_tool_call(function["name"], text, call.get("id"))


@cache
def _pin_date(source: str, date: datetime.date) -> str:
    """Shadow `strftime_now` with a macro, because transformers passes no callables to a template."""
    if "strftime_now" not in source:
        return source
    filters = "".join(
        f" | replace({directive!r}, {date.strftime(directive)!r})"
        for directive in sorted(set(_DATE_DIRECTIVE.findall(source)))
    )
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
