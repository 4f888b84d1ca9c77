"""Prepares a row's messages for the chat template."""

from preferent.data.records import Message, Text
from preferent.text.data.escaping_tokenizer import EscapingTokenizer
from preferent.text.data.image_markers import flatten_content
from preferent.text.data.template import RenderError, get_reasoning, replace_reasoning
from preferent.text.data.turn_format import TurnFormat


class MessagePreparer:
    def __init__(
        self, escaping_tokenizer: EscapingTokenizer, turn_format: TurnFormat, system_prompt: str
    ) -> None:
        self._escaping_tokenizer, self._format, self._system_prompt = (
            escaping_tokenizer,
            turn_format,
            system_prompt,
        )

    def prepare(self, text: Text, role: str, starts_conversation: bool) -> list[Message]:
        """Return escaped messages, with image markers. A missing system message gets the default."""
        messages = [{"role": role, "content": text}] if isinstance(text, str) else text
        if self._system_prompt and starts_conversation and messages and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        return [self._escape_message(message) for message in messages]

    def _escape_message(self, message: Message) -> Message:
        """Escape reserved tokens, except the delimiters of a reasoning block that starts a completion."""
        if isinstance(content := message.get("content") or "", list):
            message = message | {"content": (content := flatten_content(content))}
        if (
            len(message) == 2
            and "content" in message
            and not self._escaping_tokenizer.reserved_pattern.search(content)
        ):
            return message
        escaped, turn_format = self._escaping_tokenizer.escape_special_tokens(message), self._format
        if message["role"] != "assistant":
            return escaped
        if reasoning := get_reasoning(escaped):
            if not isinstance(reasoning, str):
                raise RenderError(f"a message's reasoning is a {type(reasoning).__name__}, and must be text")
            return replace_reasoning(escaped, reasoning)
        if content == (escaped.get("content") or ""):
            return escaped
        # A completion that was sampled after a prefilled opening delimiter has only the closing one.
        is_open = turn_format.prefills_reasoning and turn_format.end_marker in content
        if not (inline := turn_format.split_reasoning(content, is_open)):
            return escaped
        reasoning = self._escaping_tokenizer.escape_special_tokens(inline.reasoning)
        content = self._escaping_tokenizer.escape_special_tokens(
            inline.content.removeprefix(turn_format.content_start.strip())
        )
        if turn_format.renders_reasoning:
            return replace_reasoning(escaped | {"content": content}, reasoning)
        return escaped | {"content": inline.start + reasoning + inline.end + content}
