"""The options of the image commands. This module imports no heavy library, so that --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preferent.common.config import (
    Config,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Precision,
    format_cli_flag,
)
from preferent.errors import ConfigError
from preferent.runs.config import RewardOptions, RunConfig


def is_judge(reward: Any) -> bool:
    return str(reward).startswith("judge:")


@dataclass(frozen=True, kw_only=True)
class ImageJudgeOptions(Config):
    help_group = "Vision-language judge"

    criterion: str | None = None
    """What --reward judge:MODEL rates, in one sentence. By default, how well an image matches its prompt."""
    template: str | None = None
    """A file with a custom prompt template for the judge, in which {response} is the image."""
    processor_kwargs: tuple[str, ...] = ()
    """Image settings of a local judge, as KEY=VALUE, such as do_image_splitting=false."""
    server: str | None = None
    """Base URL of an OpenAI-compatible server that runs the judge, such as http://localhost:8000/v1."""
    concurrency: PositiveInt = 8
    """Maximum number of concurrent requests to the server, for each process."""
    timeout: PositiveFloat = 120.0
    """Request timeout in seconds. A request that times out is retried."""
    request_fields: tuple[str, ...] = ()
    """Extra fields of each request body, as KEY=VALUE with a JSON value. In Python, also a dict."""


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(ImageJudgeOptions, RewardOptions):
    help_group = "Model and sampling"

    model: str | Path
    """A diffusers pipeline: a Hub name, a directory or an earlier run."""
    data: Any = None
    """Prompts, or any image data that has them. An unconditional model takes none."""
    reward: tuple[str, ...] = ()
    """jpeg, jpeg-large, shapes, a CLIP model, an `image reward` run, judge:MODEL or FILE.py:FUNCTION."""
    sampling_steps: PositiveInt | None = None
    """Number of DDIM steps. By default 10 for images of up to 64 pixels per side, and 30 for larger ones."""
    guidance: NonNegativeFloat | None = None
    """Classifier-free guidance scale; 1 disables it. By default 1 for small images, and 5 for larger ones."""
    images_at_once: PositiveInt | None = None
    """Micro-batch size. It changes speed and memory, and the result only by rounding."""
    precision: Precision = "auto"
    """Compute dtype."""
    seed: NonNegativeInt = 0
    """Random seed for sampling."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("criterion", "template", "processor_kwargs", "server", "request_fields"):
            if getattr(self, name) and not any(map(is_judge, self.rewards)):
                raise ConfigError(f"{format_cli_flag(name)} has no effect without --reward judge:MODEL.")


@dataclass(frozen=True, kw_only=True)
class SampleConfig(GenerationConfig):
    """Sample images with DDIM, and write them as PNG files with a samples.jsonl that `annotate` opens."""

    help_group = "Output"

    out: str | Path
    """The output directory, which must be new or empty."""
    count: PositiveInt = 4
    """Images per prompt."""
    best: bool = False
    """Best-of-n: keep only each prompt's image with the highest --reward."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.best and not self.rewards:
            self.raise_invalid_option("best", "omitted, unless --reward is given")


@dataclass(frozen=True, kw_only=True)
class HoldoutConfig(RunConfig):
    help_group = "Evaluation"

    eval_fraction: Fraction | None = None
    """Fraction of the prompts to hold out; 0 holds out none. By default 0.1, and at most 64 prompts."""


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(HoldoutConfig):
    help_group = "Evaluation"

    eval_images: PositiveInt = 64
    """Images to sample from the initial and from the trained model, with the same seeds."""


@dataclass(frozen=True, kw_only=True)
class FineTuningConfig(EvaluationConfig, GenerationConfig):
    help_group = "Fine-tuning"

    lr: NonNegativeFloat | None = None
    """Peak learning rate. The default depends on the method and the model's size."""
    max_steps: PositiveInt | None = None
    """Number of optimizer steps. The default depends on the method and the model's size."""
    trained_share: PositiveFraction = 0.4
    """Fraction of the timesteps to train on, starting at the noisiest, which determine the content."""
    lora_rank: NonNegativeInt = 0
    """Rank of the LoRA adapter; 0 fine-tunes all of the UNet's parameters."""
    merge: bool = False
    """Merge the LoRA adapter into the saved pipeline."""
    activation_checkpointing: bool = False
    """Gradient checkpointing: recompute activations in the backward pass."""


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(FineTuningConfig):
    help_group = "Rollouts"

    batch_size: PositiveInt | None = None  # type: ignore[assignment]
    """Prompts per rollout, summed over all processes. The default depends on the model's size."""
    group_size: PositiveInt = 8
    """Images per prompt."""
    updates: PositiveInt = 2
    """Optimizer steps per rollout."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rewards:
            self.raise_invalid_option("reward", "given")
        if self.group_size < 2:
            self.raise_invalid_option("group_size", "2 or more, since advantages are relative to the group")


@dataclass(frozen=True, kw_only=True)
class RWRConfig(OnlineConfig):
    """Fine-tune a diffusion model with reward-weighted regression (RWR) on its own samples."""

    help_group = "RWR"

    temperature: PositiveFloat = 1.0
    """Temperature of the softmax over a group's standardized rewards."""
    pretraining_data: Any = None
    """Captioned images whose denoising loss is added as a regularizer."""
    pretraining_weight: NonNegativeFloat = 0.5
    """Coefficient of the denoising loss on --pretraining-data."""


@dataclass(frozen=True, kw_only=True)
class DDPOConfig(OnlineConfig):
    """Train with Denoising Diffusion Policy Optimization (DDPO): PPO on the denoising steps."""

    help_group = "Policy gradient"

    clip: PositiveFloat = 1.6
    """PPO clip range, multiplied by the latent's element count: the paper's 1e-4 times 16,384."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampling_steps == 1:
            self.raise_invalid_option("sampling_steps", "2 or more, since the last step is deterministic")


@dataclass(frozen=True, kw_only=True)
class DPOKConfig(DDPOConfig):
    """Train with DPOK: policy gradients on the denoising steps, with a value baseline and a KL penalty."""

    help_group = "Policy gradient"

    beta: NonNegativeFloat = 0.001
    """KL penalty coefficient, in standard deviations of the initial model's reward per nat."""


@dataclass(frozen=True, kw_only=True)
class DPOConfig(FineTuningConfig):
    """Train with Diffusion-DPO on preference pairs of images. --reward is used only for evaluation."""

    help_group = "Diffusion-DPO"

    data: Any
    """Image comparisons: a label store, scored samples, an image directory or Pick-a-Pic's columns."""
    batch_size: PositiveInt | None = None  # type: ignore[assignment]
    """Pairs per optimizer step, summed over all processes. The default depends on the model's size."""
    beta: PositiveFloat | None = None
    """Strength of the KL regularization toward the reference model. By default 0.1 per latent element."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(HoldoutConfig):
    """Train a Bradley-Terry reward head on frozen CLIP embeddings, from pairs or good/bad labels."""

    help_group = "Reward model"

    model: str | Path
    """A CLIP model: a Hub name or a directory."""
    data: Any
    """Labeled images: a label store, scored samples, an image directory or Pick-a-Pic's columns."""
    lr: NonNegativeFloat | None = 1e-3
    """Peak learning rate."""
    max_steps: PositiveInt | None = 500
    """Number of optimizer steps."""
    batch_size: PositiveInt = 64
    """Labels per optimizer step."""
    prompt_weight: NonNegativeFloat = 0.5
    """Coefficient of the auxiliary loss that classifies a preferred image's prompt among similar ones."""
    precision: Precision = "fp32"
    """Compute dtype. Master weights stay fp32."""


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(RunConfig):
    """Pretrain a small latent diffusion pipeline, with its CLIP model and autoencoder, on synthetic data."""

    help_group = "Synthetic data"

    lr: NonNegativeFloat | None = 2e-3
    """Peak learning rate of the UNet. CLIP and the autoencoder use half of it."""
    max_steps: PositiveInt | None = 4800
    """Optimizer steps of the UNet. CLIP and the autoencoder each take a quarter as many."""
    batch_size: PositiveInt = 32
    """Images per optimizer step."""
    caption_noise: Fraction = 0.25
    """Probability that an image's count, color or background is resampled, and may contradict its caption."""
    precision: Precision = "fp32"
    """Compute dtype. Master weights stay fp32."""
