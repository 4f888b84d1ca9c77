"""Prompts and completions as HTML: turns, reasoning, tool calls with their results, images and clips."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from markupsafe import Markup

from preferent.common.formatting import format_count
from preferent.data import media
from preferent.data.layouts.conversations import as_messages
from preferent.data.records import REASONING_KEYS, Message, Text
from preferent.rendering.elements import build_element, normalize_text
from preferent.rendering.markdown import render_code, render_markdown, render_raw

_MAX_PREVIEW_CHARACTERS = 200
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n{0,2}", re.DOTALL)


class Turn(NamedTuple):
    """`results` maps the index of each of the message's tool calls to the tool message that answers it."""

    message: Message
    results: dict[int, Message]


@dataclass(frozen=True)
class MessageRenderer:
    """`get_media_url` returns the URL of a file part, or "" if the file cannot be shown."""

    get_media_url: Callable[[media.ContentPart], str]

    def render_prompt(self, prompt: Text | None, tools: Sequence[Any] | None = None) -> Markup:
        """Tool schemas, and the turns before the last user turn, are folded."""
        turns = pair_tool_results(as_messages(prompt or [], "user"))
        user_indices = [index for index, turn in enumerate(turns) if turn.message["role"] == "user"]
        split_index = max(user_indices, default=0)
        elements = [self._render_turn(turn, shows_role=len(turns) > 1) for turn in turns]
        if split_index:
            preview = format_preview([turns[0].message])
            summary = f"{format_count(split_index, 'earlier turn')}: {preview}"
            elements[:split_index] = [
                _render_fold(summary, *elements[:split_index], class_name="earlier-turns")
            ]
        if tools:
            elements.insert(0, _render_tool_schemas(tools))
        return (
            build_element("div", *elements, class_="prompt messages", tabindex="0") if elements else Markup()
        )

    def render_completion(self, completion: Text, title: str, is_truncated: bool = False) -> Markup:
        turns = pair_tool_results(as_messages(completion, "assistant"))
        badge = build_element("span", "Truncated at the token limit", class_="truncated")
        header = build_element(
            "header", build_element("b", normalize_text(title), class_="title"), badge if is_truncated else ""
        )
        elements = [self._render_turn(turn, shows_role=len(turns) > 1) for turn in turns]
        return build_element("article", header, *elements, class_="completion messages")

    def _render_turn(self, turn: Turn, shows_role: bool) -> Markup:
        message = turn.message
        role, calls = normalize_text(message["role"]), message.get("tool_calls") or []
        reasoning_texts, content = split_reasoning(message)
        elements = [
            # Reasoning starts unfolded if the message has nothing else, as after a truncation.
            _render_fold(
                "reasoning",
                render_markdown(str(text)),
                class_name="reasoning",
                is_open=not (content or calls),
            )
            for text in reasoning_texts
        ]
        if content or not (calls or reasoning_texts):
            elements += self._render_content(content, is_tool_result=role == "tool")
        elements += [self._render_call(call, turn.results.get(index)) for index, call in enumerate(calls)]
        label = f"{role}: {normalize_text(message['name'])}" if role == "tool" and "name" in message else role
        if shows_role or role not in ("user", "assistant"):
            elements.insert(0, build_element("p", label, class_="label"))
        return build_element("div", *elements, class_="turn", data_role=role)

    def _render_content(self, content: Any, is_tool_result: bool) -> Iterator[Markup]:
        for part in content if isinstance(content, list) else [{"text": content}]:
            if media.is_file_part(part):
                yield self._render_media(part)
            elif not isinstance(part, dict) or "text" not in part:
                yield render_code(_format_json(part))
            elif is_tool_result and part["text"]:
                yield render_raw(normalize_text(part["text"]), class_name="output")
            else:
                yield render_markdown(str(part["text"]))

    def _render_media(self, part: media.ContentPart) -> Markup:
        if not (url := self.get_media_url(part)):
            return build_element("p", f"({part['type']} not available)", class_="placeholder")
        if media.get_content_type(url).startswith("video/"):
            flags = dict.fromkeys(["controls", "autoplay", "muted", "loop", "playsinline"], True)
            return build_element("video", src=url, **flags)
        return render_image(url, part["type"])

    def _render_call(self, call: Any, result: Message | None) -> Markup:
        """The call's id is omitted, since its format may reveal the provider."""
        function = get_function(call)
        name = build_element("code", normalize_text(function.get("name", "")))
        elements = [
            build_element("p", build_element("span", "tool call", class_="label"), " ", name),
            build_element("div", _render_arguments(function.get("arguments")), class_="formatted"),
            render_raw(_format_json(function.get("arguments"))),
        ]
        if result is not None:
            content = self._render_content(result.get("content") or "", is_tool_result=True)
            label = build_element("p", "result", class_="label")
            elements.append(build_element("div", label, *content, class_="tool-result"))
        return build_element("section", *elements, class_="tool-call")


def render_image(url: str, description: str) -> Markup:
    """The checkbox enlarges the image without a script."""
    checkbox = build_element("input", type="checkbox", aria_label="Enlarge the image")
    return build_element("label", checkbox, build_element("img", src=url, alt=description), class_="image")


def pair_tool_results(messages: Sequence[Message]) -> list[Turn]:
    """Attach each tool message to a call of the preceding turn: by its id, else by its name and order."""
    turns: list[Turn] = []
    calling_turn = None
    for message in messages:
        index = _find_call_index(calling_turn, message) if calling_turn else None
        if calling_turn and index is not None:
            calling_turn.results[index] = message
        else:
            turns.append(Turn(message, {}))
            if message["role"] != "tool":
                calling_turn = turns[-1]
    return turns


def split_reasoning(message: Message) -> tuple[list[str], Any]:
    """Return the message's reasoning texts, and its content without them."""
    # Inference servers repeat the reasoning under several keys.
    texts = [str(message[key]) for key in REASONING_KEYS if message.get(key)]
    content = message.get("content") or ""
    is_assistant_text = message["role"] == "assistant" and isinstance(content, str)
    if is_assistant_text and (match := _INLINE_REASONING.match(content)):
        texts.append(match[1].strip("\n"))
        content = content[match.end() :]
    return list(dict.fromkeys(texts)), content


def get_function(call: Any) -> dict[str, Any]:
    """Return the name and the arguments of a tool call, or the name and the parameters of a schema."""
    function = call.get("function", call) if isinstance(call, dict) else call
    return function if isinstance(function, dict) else {"name": function}


def format_plain_text(text: Text | None) -> str:
    """Return all text of a prompt or a completion, with its reasoning and tool calls, but no roles."""
    sections = []
    for message in as_messages(text or [], "assistant"):
        reasoning_texts, content = split_reasoning(message)
        functions = map(get_function, message.get("tool_calls") or [])
        sections += [*reasoning_texts, media.describe_content(content)]
        sections += [
            f"{function.get('name')} {_format_json(function.get('arguments'))}" for function in functions
        ]
    return normalize_text("\n\n".join(filter(None, sections)))


def format_preview(text: Text | None) -> str:
    """Return the start of the last user message, or else of the whole text, on one line."""
    messages = as_messages(text or [], "user")
    user_messages = [message for message in messages if message["role"] == "user"]
    return " ".join(format_plain_text(user_messages[-1:] or messages).split())[:_MAX_PREVIEW_CHARACTERS]


def _find_call_index(turn: Turn, result: Message) -> int | None:
    if result["role"] != "tool":
        return None
    calls = enumerate(turn.message.get("tool_calls") or [])
    open_calls = {
        index: call for index, call in calls if index not in turn.results and isinstance(call, dict)
    }
    if (call_id := result.get("tool_call_id")) and any(call.get("id") for call in open_calls.values()):
        return next((index for index, call in open_calls.items() if call.get("id") == call_id), None)
    names = {index: get_function(call).get("name") for index, call in open_calls.items()}
    return next((index for index, name in names.items() if result.get("name", name) == name), None)


def _render_arguments(arguments: Any) -> Markup:
    """Values are JSON, which tells 5 from "5". A string of several lines is shown as code instead."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            if isinstance(decoded := json.loads(arguments), dict):
                arguments = decoded
    if not isinstance(arguments, dict):
        return render_code(normalize_text(arguments)) if arguments else Markup()
    entries = []
    for name, value in arguments.items():
        text = normalize_text(value) if isinstance(value, str) and "\n" in value else _format_json(value)
        element = render_code(text.removesuffix("\n")) if "\n" in text else build_element("code", text)
        entries.append(
            build_element("div", build_element("dt", normalize_text(name)), build_element("dd", element))
        )
    return build_element("dl", *entries, class_="arguments", dir="ltr")


def _render_tool_schemas(tools: Sequence[Any]) -> Markup:
    functions = [get_function(tool) for tool in tools]
    names = ", ".join(normalize_text(function.get("name", "")) for function in functions)
    schemas = [render_code(_format_json(function)) for function in functions]
    return _render_fold(f"{format_count(len(tools), 'tool')}: {names}", *schemas, class_name="tools")


def _render_fold(summary: str, *children: str, class_name: str, is_open: bool = False) -> Markup:
    body = build_element("div", *children)
    return build_element(
        "details", build_element("summary", summary), body, class_=f"fold {class_name}", open=is_open
    )


def _format_json(value: Any) -> str:
    return normalize_text(json.dumps(value, ensure_ascii=False, indent=2, default=repr))
