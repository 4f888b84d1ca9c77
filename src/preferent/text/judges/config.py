"""The options of `judge`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from preferent.common.config import NonNegativeInt, PositiveInt, Precision, parse_key_values
from preferent.text.config import JudgeOptions, Quantization


@dataclass(frozen=True, kw_only=True)
class PairOptions(JudgeOptions):
    help_group = "Pairwise judge prompt"

    style: Literal["auto", "base", "detailed", "options"] = "auto"
    """The built-in prompt template. auto selects one on half of the human labels, if there are any."""
    shots: NonNegativeInt = 0
    """Number of few-shot examples in the judge's prompt."""
    examples: Any = None
    """Comparisons to take the few-shot examples from. Each text preset has two built-in ones."""
    chain_of_thought: bool = False
    """Have the judge generate its reasoning before its label."""
    self_consistency: PositiveInt = 1
    """Number of sampled chains of thought whose labels are averaged. 1 is a single greedy one."""
    reasoning_tokens: PositiveInt = 192
    """Maximum number of tokens in one chain of thought."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.self_consistency > 1 and not self.chain_of_thought:
            self.raise_invalid_option("self_consistency", "used with --chain-of-thought")
        if self.examples is not None and not self.shots:
            self.raise_invalid_option("shots", "greater than 0 with --examples")
        if self.shots and self.examples is None and self.criterion:
            self.raise_invalid_option(
                "shots", "used with --examples, since the built-in ones follow another criterion"
            )
        if self.template is not None and self.style != "auto":
            self.raise_invalid_option("style", "omitted with --template")


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(PairOptions):
    """Label completions with an LLM judge (RLAIF), and report its biases and its agreement with humans."""

    help_group = "Data and model"

    model: str | Path
    """The judge: a causal or encoder-decoder model, or the name of a model on --server."""
    data: Any
    """Pairs or groups of completions, labeled or not."""
    out: str | Path
    """The JSONL file to write. Repeating the command resumes the job."""
    columns: tuple[str, ...] = ()
    """Column mapping, as CANONICAL=SOURCE."""
    human_labels: Any = None
    """Human comparisons to evaluate the judge on. By default, the labels in --data."""
    pointwise: bool = False
    """Score each completion from 1 to 10 instead of comparing pairs."""
    seed: NonNegativeInt = 0
    """Random seed for sampled chains of thought and votes."""
    precision: Precision = "auto"
    """Compute dtype of a local judge."""
    quantize: Quantization | None = None
    """Load a local judge's linear layers in 4-bit NF4 (bitsandbytes)."""
    processor_kwargs: tuple[str, ...] = ()
    """Image settings of a local vision-language judge, as KEY=VALUE, such as do_image_splitting=false."""
    token_budget: PositiveInt | None = None
    """Tokens per micro-batch. It affects speed and memory, and the result only by rounding."""
    trust_remote_code: bool = False
    """Allow custom code from the model's repository."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("quantize", "processor_kwargs"):
            if getattr(self, name) and self.server:
                self.raise_invalid_option(name, "omitted with --server")
        if self.pointwise:
            self.require_defaults(PairOptions, "omitted with --pointwise")

    def get_processor_kwargs(self) -> dict[str, Any]:
        return parse_key_values("processor_kwargs", self.processor_kwargs)
