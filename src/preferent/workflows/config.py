"""The options of `eval` and `align`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preferent.common.config import Config, Port
from preferent.errors import ConfigError
from preferent.text.config import InferenceConfig, ToolOptions
from preferent.text.judges.config import PairOptions

HUMAN_JUDGE = "people"


@dataclass(frozen=True, kw_only=True)
class EvalConfig(ToolOptions, PairOptions, InferenceConfig):
    """Measure a model's win rate over a baseline, both raw and length-controlled."""

    help_group = "Win rate"

    baseline: str | Path
    """The model to compare with."""
    judge: Any = None
    """A language model, a model on --server, any reward, or `people`. Required without --environment."""
    out: str | Path
    """The run directory. Repeating the command resumes the run."""
    label: str | None = None
    """The desirable class, for a classifier with several classes."""
    harmless: bool = False
    """Also measure the rate of harmless completions. --preset harmlessness implies it."""
    port: Port = 0
    """Port of the annotation server. By default, any free port."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.judge is None and self.environment is None:
            raise ConfigError("--judge is missing. Pass a language model, a reward, or `people`.")


@dataclass(frozen=True, kw_only=True)
class AlignConfig(Config):
    """Run an RLHF or RLAIF pipeline from a recipe: sample, label, train and evaluate."""

    help_group = "Pipeline"

    recipe: Any
    """A TOML file. In Python, also a dict."""
    out: str | Path
    """The run directory for all stages. Repeating the command resumes the run."""
