"""The options of `export` and `chat`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from preferent.common.config import (
    Config,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFraction,
    PositiveInt,
    Precision,
)
from preferent.data.config import TemplateOptions
from preferent.text.config import Quantization


@dataclass(frozen=True, kw_only=True)
class _ModelOptions(Config):
    help_group = "Model"

    model: str | Path
    """A run (finished, stopped or running), a model directory, a PEFT adapter or a Hub model."""
    trust_remote_code: bool = False
    """Allow custom code from the model's repository to run."""


@dataclass(frozen=True, kw_only=True)
class ExportConfig(_ModelOptions):
    """Export a text model for serving: merged, in another dtype, as GGUF, or to the Hub."""

    help_group = "Export"

    out: str | Path
    """The directory to create. It must be absent or empty."""
    step: PositiveInt | None = None
    """Export the run's model of this step. By default the latest one."""
    merge: bool | None = None
    """Merge an adapter into its base model. By default only if the base is local, or for --format gguf."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of the weights. auto is the base model's, and leaves an unmerged adapter unchanged."""
    format: Literal["hf", "gguf"] = "hf"
    """hf is safetensors for transformers and vLLM. gguf is for llama.cpp, with an Ollama Modelfile."""
    llama_cpp: str | Path | None = None
    """A clone of llama.cpp, or its convert_hf_to_gguf.py. By default that script is looked up on PATH."""
    push_to_hub: str | None = None
    """Also upload the export to this Hub repository, as OWNER/NAME."""
    public: bool = False
    """Create a public Hub repository, or upload to one. By default it must be private."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public and self.push_to_hub is None:
            self.raise_invalid_option("public", "used with --push-to-hub")
        if self.llama_cpp is not None and self.format != "gguf":
            self.raise_invalid_option("llama_cpp", "used with --format gguf")
        if self.merge is False and self.format == "gguf":
            self.raise_invalid_option("merge", "omitted with --format gguf, which merges every adapter")


@dataclass(frozen=True, kw_only=True)
class _ChatModelOptions(_ModelOptions):
    help_group = "Model"

    baseline: str | Path | None = None
    """A second model that answers each message too, in a conversation of its own."""
    prompt: tuple[str, ...] = ()
    """User messages to send in order. By default each line of standard input is one."""
    quantize: Quantization | None = None
    """Load the linear layers in 4-bit NF4 (bitsandbytes)."""
    precision: Precision = "auto"
    """Compute dtype."""


@dataclass(frozen=True, kw_only=True)
class ChatConfig(TemplateOptions, _ChatModelOptions):
    """Chat with a model in the terminal, optionally beside a baseline."""

    help_group = "Sampling"

    max_new_tokens: PositiveInt = 1024
    """Maximum number of tokens per response."""
    max_length: PositiveInt | None = None
    """Maximum tokens in the conversation; older turns are dropped. By default the model's context length."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature; 0 is greedy decoding."""
    top_p: PositiveFraction = 1.0
    """Nucleus sampling threshold; 1 disables it."""
    top_k: NonNegativeInt = 0
    """Sample from the k most probable tokens; 0 disables it."""
    stop: tuple[str, ...] = ()
    """Stop strings, in addition to the model's stop tokens."""
    seed: NonNegativeInt = 0
    """Random seed for sampling."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("prompt", "stop"):
            value = getattr(self, name)
            items = (value,) if isinstance(value, str) else tuple(value)
            if not all(isinstance(item, str) and item for item in items):
                self.raise_invalid_option(name, "strings that are not empty")
            object.__setattr__(self, name, items)
