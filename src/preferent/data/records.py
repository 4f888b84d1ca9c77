"""`RawRow`, which every source yields, and `Example`, which every layout parses it into."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from preferent.common.hashing import hash_text
from preferent.data.media import Message as Message
from preferent.data.media import remove_image_paths

Text = str | list[Message]

DatasetKind = Literal["comparisons", "good/bad", "unlabelled", "demonstrations", "prompts"]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which a message may hold its reasoning."""

NO_ATTRIBUTE = "none"
"""The name by which `SOURCE:ATTRIBUTE` selects the rows without an attribute."""


class RawRow(NamedTuple):
    """A row as its source stores it. `cells` maps column names to values, unless the row is malformed."""

    location: str
    cells: Any
    from_table: bool = False
    subdirectory: str = ""
    """The directory of the row's file, relative to the source directory."""


class Comparison(NamedTuple):
    """Two indices into `Example.completions`, and the probability (0.5 to 1) that `chosen` is better."""

    chosen: int
    rejected: int
    preference: float = 1.0


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt, its distinct completions in source order, and their labels.

    The prompt and the completions are all strings or all message lists. A pair has two completions and one
    comparison, a ranking has k completions, a demonstration has one, and a bare prompt has none. A complete
    conversation or a document is a demonstration with an empty prompt.
    """

    prompt: Text
    completions: tuple[Text, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    is_desirable: bool | None = None
    """The binary label of a single completion, as KTO uses it."""
    tools: list[dict[str, Any]] | None = None
    extra_columns: dict[str, Any] = field(default_factory=dict)
    """The source columns that the layout did not consume."""
    location: str = ""
    """The position in the source, such as "line 3"."""
    comparison_columns: tuple[dict[str, Any], ...] = ()
    """Empty, or for each comparison the extra columns that differ between the joined rows."""
    scores: tuple[float, ...] = ()
    """Empty, or for each completion the score from which the comparisons were derived."""
    truncated: tuple[bool, ...] = ()
    """Empty, or for each completion whether generation stopped at a token limit."""
    task_key: str = ""
    """Distinguishes rows with one prompt, for which an environment sets different tasks. It is not stored."""

    def is_truncated(self, index: int) -> bool:
        """Whether `completions[index]` is incomplete, so that no end-of-turn token may follow it."""
        return bool(self.truncated) and self.truncated[index]


def has_media(example: Example) -> bool:
    """Whether a completion has a content part that is not text."""
    return any(
        isinstance(message["content"], list)
        for completion in example.completions
        if isinstance(completion, list)
        for message in completion
    )


def serialize_text(text: Text, role: str, *, with_reasoning: bool | None = None) -> str:
    """Return a canonical string, which is equal for a bare string and a single message from `role`.

    By default, reasoning is included if `role` is "assistant".
    """
    if isinstance(text, str):
        return text.strip()
    with_reasoning = role == "assistant" if with_reasoning is None else with_reasoning
    if len(text) == 1 and text[0]["role"] == role:
        return _serialize_message(text[0], with_reasoning)
    return "".join(
        [f"\0{message['role']}\0{_serialize_message(message, with_reasoning)}" for message in text]
    )


def _serialize_message(message: Message, with_reasoning: bool) -> str:
    content = message["content"]
    text = (
        content.strip()
        if isinstance(content, str)
        else json.dumps(remove_image_paths(content), sort_keys=True)
    )
    if len(message) == 2:  # Only `role` and `content`.
        return text
    if with_reasoning:
        text = "".join(f"{str(message[key]).strip()}\2" for key in REASONING_KEYS if message.get(key)) + text
    return text + json.dumps(message["tool_calls"], sort_keys=True) if "tool_calls" in message else text


def compute_prompt_key(example: Example) -> int:
    """Return a stable hash that is equal for examples with the same prompt.

    An empty prompt is replaced by the conversation through its first user turn, or by the sorted completions.
    """
    if prompt := serialize_text(example.prompt, "user"):
        return hash_text(prompt + example.task_key)
    if example.completions and isinstance(conversation := example.completions[0], list):
        for index, message in enumerate(conversation):
            if message["role"] == "user":
                return hash_text(serialize_text(conversation[: index + 1], "user"))
    texts = (serialize_text(text, "assistant", with_reasoning=False) for text in example.completions)
    return hash_text("\1".join(sorted(texts)))
