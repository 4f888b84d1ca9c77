"""The options of `data check` and `data convert`, and the chat template options of every text command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preferent.common.config import Config, PositiveInt, parse_key_values


@dataclass(frozen=True, kw_only=True)
class _SourceOptions(Config):
    help_group = "Data"

    data: Any
    """A file, a directory or a Hub dataset (OWNER/NAME:SPLIT). In Python, also an iterable of rows."""
    columns: tuple[str, ...] = ()
    """Map canonical names to source columns, as in prompt=topic chosen=left_text."""


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Config):
    help_group = "Chat template"

    chat_template: str = "auto"
    """auto (the tokenizer's), tools (it, with tool calling added), none (bare strings), or a Jinja file."""
    template_kwargs: tuple[str, ...] = ()
    """Variables for the chat template, as KEY=VALUE, such as enable_thinking=false. In Python, a dict."""
    system_prompt: str | None = None
    """A system message for every conversation that has none."""
    processor_kwargs: tuple[str, ...] = ()
    """Image settings of a vision-language model, as KEY=VALUE, such as do_image_splitting=false."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_template_kwargs()
        self.get_processor_kwargs()

    def get_processor_kwargs(self) -> dict[str, Any]:
        return parse_key_values("processor_kwargs", self.processor_kwargs)

    def get_template_kwargs(self) -> dict[str, Any]:
        return parse_key_values("template_kwargs", self.template_kwargs)


@dataclass(frozen=True, kw_only=True)
class _TokenizationOptions(TemplateOptions):
    help_group = "Tokenization"

    model: str | Path | None = None
    """Count tokens and render a sample row with this model's tokenizer and chat template."""
    max_length: PositiveInt | None = None
    """Maximum tokens in a prompt and one completion. By default the model's context length."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own code."""


@dataclass(frozen=True, kw_only=True)
class CheckConfig(_SourceOptions, _TokenizationOptions):
    """Validate a dataset, and report its layout, dropped rows, label biases and duplicates."""

    help_group = "Data"

    eval_data: Any = None
    """Evaluation data to check for overlap with --data."""


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(_SourceOptions):
    """Convert a dataset to JSONL in the canonical layout."""

    out: str | Path
    """The JSONL file to create. It must not exist."""
