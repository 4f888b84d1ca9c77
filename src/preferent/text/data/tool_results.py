"""Encodes the tokens between two assistant turns: the tool results and the next generation prompt.

The sampled turn is never rendered again. A probe call stands in for it, so that it does not matter whether
the template would rewrite the turn, or could render it at all.
"""

import re
import threading
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace

from tokenizers import AddedToken, Tokenizer

from preferent.data.media import describe_content
from preferent.data.records import Example, Message
from preferent.errors import ModelError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.escaping_tokenizer import EscapingTokenizer
from preferent.text.data.prefix_tree import TokenIds
from preferent.text.data.template import (
    CONTENT_PROBE,
    MALFORMED_CALL_NAME,
    PROBE_USER_MESSAGE,
    RenderError,
    TemplateInputs,
    make_call_message,
    make_tool_call,
)
from preferent.text.data.template_options import get_row_kwargs
from preferent.text.data.tool_template import TOOL_TEMPLATE_OPTION, probe_tool_support
from preferent.text.data.turn_format import count_shared_characters

_RESULT_PROBE = "zqresult0qz"
# Bounds the text that is tokenized before it is truncated.
_MAX_CHARACTERS_PER_TOKEN = 16


def validate_tool_support(renderer: ChatRenderer) -> None:
    """Raise unless the chat template renders tools, and its calls can be parsed."""
    support = probe_tool_support(renderer.template)
    if not all(support):
        missing = "tool definitions" if support.renders_calls else "tool calls"
        raise ModelError(
            f"The model's chat template does not render {missing}. Pass --chat-template "
            f"{TOOL_TEMPLATE_OPTION} to add them, and teach the model that format with `preferent sft` first."
        )
    if not renderer.parser.can_parse_calls:
        raise ModelError(
            "The tool call syntax of the model's chat template cannot be parsed. Set `response_template` in "
            f"its tokenizer, or pass a Jinja file or `{TOOL_TEMPLATE_OPTION}` as --chat-template."
        )


class ToolResultEncoder:
    """A result is encoded as plain text: it yields no special token, and no added token of the template."""

    def __init__(self, renderer: ChatRenderer) -> None:
        validate_tool_support(renderer)
        self._renderer = renderer
        self._added_tokens = renderer.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._terminators = renderer.tokenizer.convert_ids_to_tokens(list(renderer.stop_ids))
        self._tokenizer = _build_strict_tokenizer(renderer)
        self._find_terminator = cache(self._probe_terminator)
        # The tokenizer changes a setting while it encodes, and several batches may run at once.
        self._lock = threading.Lock()

    def truncate_text(self, text: str, max_tokens: int) -> str:
        """Keep `max_tokens` tokens, half from each end of `text`, and mark the omitted middle."""
        if len(text.encode()) <= max_tokens:
            return text
        window = max_tokens * _MAX_CHARACTERS_PER_TOKEN
        clipped = text if len(text) <= window else text[: window // 2] + text[-window // 2 :]
        with self._lock:
            _, offsets = next(self._tokenizer.encode([self._tokenizer.escape_special_tokens(clipped)]))
        if len(offsets) <= max_tokens and clipped is text:
            return text
        kept_count = min(max_tokens, len(offsets)) // 2
        head_length = min(offsets[kept_count][0], window // 2)
        tail_length = min(len(clipped) - offsets[-kept_count - 1][1], window // 2)
        omitted_length = len(text) - head_length - tail_length
        return (
            f"{text[:head_length]}\n[{omitted_length} characters omitted]\n{text[len(text) - tail_length :]}"
        )

    def encode_results(self, example: Example, results: Sequence[Message], last_token_id: int) -> TokenIds:
        """Return the ids, (num_tokens,), that follow a turn which ended with `last_token_id`."""
        added_token = self._added_tokens.get(last_token_id)
        stop_token = added_token.content if added_token else ""
        try:
            text = self._render_results(example, results, stop_token)
        except RenderError as error:
            raise ModelError(f"On a tool result, {error}. Give another with --chat-template.") from error
        # A tokenizer may treat the start of a text differently from the text after a special token.
        anchor = stop_token or self._renderer.tokenizer.eos_token
        with self._lock:
            return next(self._tokenizer.encode([anchor + text]))[0][1:]

    def _render_results(self, example: Example, results: Sequence[Message], stop_token: str) -> str:
        renderer, escape = self._renderer, self._tokenizer.escape_special_tokens
        # The system message and the template's variables may select the generation prompt.
        first_message, system_prompt = example.prompt[0], renderer.system_prompt
        if isinstance(first_message, dict) and first_message["role"] == "system":
            system_prompt = describe_content(first_message["content"])
        messages: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        call_message, results = _make_probe_exchange(escape(list(results)))
        messages += [PROBE_USER_MESSAGE, call_message]
        inputs = TemplateInputs(example.tools, get_row_kwargs(example))
        text = renderer.template.render([*messages, *results], inputs, add_generation_prompt=True)
        text = text.partition(CONTENT_PROBE)[2]

        if not (terminator := self._find_terminator(stop_token)):
            call_end = renderer.template.render(messages, inputs).partition(CONTENT_PROBE)[2]
            call_end = re.split("|".join(map(re.escape, self._terminators)), call_end)[0]
            return text[count_shared_characters(call_end, text) :]
        # Any stop token can stand for the end of a turn, but not for a token that is specific to calls.
        is_replaced = terminator == stop_token or (
            stop_token and terminator in renderer.turn_format.turn_suffix
        )
        return ("" if is_replaced else terminator) + text.partition(terminator)[2]

    def _probe_terminator(self, stop_token: str) -> str:
        """Return the first stop token that the template writes between a call and its result, if any."""
        call_message, results = _make_probe_exchange(
            [{"role": "tool", "name": "probe", "content": _RESULT_PROBE}]
        )
        text = self._renderer.template.render([PROBE_USER_MESSAGE, call_message, *results], None, True)
        between = text.partition(CONTENT_PROBE)[2].partition(_RESULT_PROBE)[0]
        match = re.search("|".join(map(re.escape, filter(None, [stop_token, *self._terminators]))), between)
        return match[0] if match else ""


def _make_probe_exchange(results: list[Message]) -> tuple[Message, list[Message]]:
    """Return a call for each result, of which the last has `CONTENT_PROBE`, and the results with call ids."""
    results = [{"tool_call_id": f"call{index:05d}"} | result for index, result in enumerate(results)]
    if results[0]["name"] == MALFORMED_CALL_NAME:  # After a probe call, it is an ordinary result.
        results[0]["name"] = "error"
    calls = [
        make_tool_call(
            result["name"], {"key": CONTENT_PROBE if result is results[-1] else ""}, result["tool_call_id"]
        )
        for result in results
    ]
    return make_call_message(calls), results


def _build_strict_tokenizer(renderer: ChatRenderer) -> EscapingTokenizer:
    """Markers such as Qwen's `</tool_response>` are added tokens, but not special ones."""
    backend = Tokenizer.from_str(renderer.tokenizer.backend_tokenizer.to_str())
    template_text = renderer.template.text + renderer.turn_format.render_examples()
    template_text += renderer.turn_format.reasoning_start + renderer.turn_format.reasoning_end
    backend.add_special_tokens(
        [
            AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token in backend.get_added_tokens_decoder().values()
            if not token.special
            and re.search(r"[^\w\s\u2581]", token.content)
            and (token.content in template_text or token.content.startswith("<|"))
        ]
    )
    return EscapingTokenizer(SimpleNamespace(backend_tokenizer=backend))
