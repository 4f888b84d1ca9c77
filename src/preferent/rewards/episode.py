"""The messages and the outcome of one episode with tools."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from preferent.data.records import Message, Text

ToolErrorKind = Literal["malformed_call", "unknown_tool", "invalid_arguments", "exception", "timeout"]


class ToolError(NamedTuple):
    """A failed call. The model reads `message` in place of a result."""

    kind: ToolErrorKind
    tool_name: str
    message: str


@dataclass(frozen=True)
class Episode:
    """`messages` follow the prompt, and the last one is the assistant's."""

    messages: list[Message]
    observation: str = ""  # What the environment's `reset` returned, which extends the prompt
    last_turn_length: int = 0  # In tokens
    tool_call_count: int = 0  # With the failed calls
    tool_errors: tuple[ToolError, ...] = ()
    reached_turn_limit: bool = False
    environment_reward: float | None = None
    # The instance exists only in the process that ran the episode.
    environment: Any = field(default=None, compare=False, repr=False)

    @property
    def turn_count(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    def format_transcript(self) -> str:
        """Return the messages as plain text, with one line for each call and each result."""
        lines = []
        for message in self.messages:
            lines.append(f"-> {message['content']}" if message["role"] == "tool" else message["content"])
            for function in (call["function"] for call in message.get("tool_calls", ())):
                lines.append(f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})")
        return "\n".join(filter(None, lines))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, without `environment`."""
        return {name: value for name, value in vars(self).items() if name != "environment"}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        tool_errors: Any = tuple(ToolError(*error) for error in record["tool_errors"])
        return cls(**record | {"tool_errors": tool_errors})

    def __reduce__(self) -> tuple[Any, ...]:
        """Other ranks receive the episode without its environment, which may not be picklable."""
        return self.from_dict, (self.to_dict(),)


def append_observation(prompt: Text, observation: str) -> Text:
    """Join `observation` to the last user message, with no separator, as TRL does."""
    if not observation:
        return prompt
    assert isinstance(prompt, list)
    for index, message in reversed(list(enumerate(prompt))):
        if message["role"] == "user":
            content = message["content"]
            content = content + (
                observation if isinstance(content, str) else [{"type": "text", "text": observation}]
            )
            return [*prompt[:index], message | {"content": content}, *prompt[index + 1 :]]
    return [*prompt, {"role": "user", "content": observation}]
