"""The configs of the text commands. This module imports nothing heavy, so that --help is quick."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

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
    parse_key_values,
)
from preferent.data.config import TemplateOptions
from preferent.errors import ConfigError
from preferent.runs.config import RewardOptions, RunConfig
from preferent.text.variants import VariantName

JUDGE_PREFIX = "judge:"

Quantization = Literal["4bit"]


def _validate_server_url(option_name: str, url: str | None) -> None:
    if url is not None and not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
        # The message omits the URL, which may contain an API key.
        raise ConfigError(
            f"{format_cli_flag(option_name)} must be a base URL, such as http://localhost:8000/v1, with no "
            "password or query. Set the API key in the environment variable PREFERENT_API_KEY."
        )


@dataclass(frozen=True, kw_only=True)
class TextConfig(TemplateOptions):
    help_group = "Model and data"

    model: str | Path
    """A Hub model (NAME or NAME@REVISION), a model directory, a PEFT adapter or a run directory."""
    data: Any
    """A file, a directory or a Hub dataset. In Python, also a list of dicts or a Dataset."""
    columns: tuple[str, ...] = ()
    """Column mapping, as CANONICAL_NAME=SOURCE_COLUMN, such as prompt=question."""
    quantize: Quantization | None = None
    """Load the model's linear layers in 4-bit NF4 (bitsandbytes). Training then needs --lora-rank (QLoRA)."""
    token_budget: PositiveInt | None = None
    """Tokens per micro-batch. It changes speed and memory, and the result only by rounding."""
    trust_remote_code: bool = False
    """Allow custom code from the model's repository to run."""


@dataclass(frozen=True, kw_only=True)
class TrainingDataOptions(Config):
    help_group = "Training and evaluation data"

    epochs: PositiveInt = 1
    """Number of epochs. --max-steps overrides it."""
    eval_data: Any = None
    """Evaluation dataset. By default a fraction of --data is held out, split by prompt."""
    eval_fraction: Fraction | None = None
    """Fraction of the prompts to hold out; 0 disables evaluation. By default 0.1, up to 1,000 prompts."""
    max_length: PositiveInt | None = None
    """Truncate a prompt and its completion to this many tokens. By default the model's context length."""
    allow_untrusted_judge: bool = False
    """Train on the labels or scores of a judge that is no better than chance."""


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Config):
    help_group = "LoRA and memory"

    lora_rank: NonNegativeInt = 0
    """Rank of the LoRA adapter; 0 is full fine-tuning."""
    lora_alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank. By default 32, for which the default --lr is chosen."""
    lora_targets: tuple[str, ...] = ()
    """Names of the layers to adapt, such as q_proj v_proj. By default all linear layers of the backbone."""
    merge: bool = False
    """Merge the LoRA adapter into the exported model."""
    activation_checkpointing: bool = False
    """Gradient checkpointing: recompute activations in the backward pass."""
    shard: bool = False
    """Under torchrun, shard parameters, gradients and optimizer state across the processes (FSDP2)."""

    def get_lora_targets(self) -> list[str]:
        """Commas separate names too, as in other trainers' configs."""
        items = [self.lora_targets] if isinstance(self.lora_targets, str) else self.lora_targets
        return [name for item in items for name in item.replace(",", " ").split() if name != "all-linear"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig(MemoryOptions, TrainingDataOptions, RunConfig, TextConfig):
    """The options of every text trainer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("quantize", "lora_alpha", "lora_targets"):
            if getattr(self, name) and not self.lora_rank:
                self.raise_invalid_option(name, "used with --lora-rank, such as --lora-rank 16")
        if self.quantize and self.shard:
            self.raise_invalid_option(
                "quantize", "omitted with --shard, since FSDP cannot shard 4-bit weights"
            )


@dataclass(frozen=True, kw_only=True)
class SFTConfig(TrainConfig):
    """Run supervised fine-tuning (SFT) on demonstrations or on chosen completions."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(TrainConfig):
    """Train a Bradley-Terry reward model on preference data."""


@dataclass(frozen=True, kw_only=True)
class DPOConfig(TrainConfig):
    """Train with Direct Preference Optimization (DPO), or a variant such as IPO or SimPO."""

    help_group = "DPO"

    variant: VariantName = "dpo"
    """The loss function. `likelihood` adds the SFT loss of the chosen completion to DPO's."""
    beta: PositiveFloat | None = None
    """Strength of the KL regularization toward the reference model. By default 0.1, and 2 for simpo."""
    simpo_margin: NonNegativeFloat = 1.0
    """Target reward margin (gamma) of --variant simpo."""
    likelihood_weight: NonNegativeFloat = 1.0
    """Weight of the SFT loss in --variant likelihood."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, variant in (("simpo_margin", "simpo"), ("likelihood_weight", "likelihood")):
            if getattr(self, name) != getattr(DPOConfig, name) and self.variant != variant:
                self.raise_invalid_option(name, f"used with --variant {variant}")


@dataclass(frozen=True, kw_only=True)
class KTOConfig(TrainConfig):
    """Train with Kahneman-Tversky Optimization (KTO) on completions labeled good or bad."""

    help_group = "KTO"

    beta: PositiveFloat = 0.1
    """Strength of the KL regularization toward the reference model."""
    good_weight: PositiveFloat | None = None
    """Loss weight of a desirable completion; an undesirable one has 1. By default it balances the classes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size < 2:
            self.raise_invalid_option("batch_size", "at least 2, since each step estimates the KL baseline")


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(TextConfig):
    """Score every completion with a reward model, or with a language model's log-probability."""

    help_group = "Scoring"

    out: str | Path
    """The output JSONL file."""
    label: str | None = None
    """For a multi-class classifier, the class whose probability is the score."""
    precision: Precision = "auto"
    """Compute dtype. On a CPU, auto is fp32."""


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(Config):
    """The order of these fields is part of the fingerprint in stored trust reports."""

    help_group = "LLM judge"

    criterion: str | None = None
    """The judge's criterion: one sentence that defines "better"."""
    preset: Literal["helpfulness", "harmlessness", "summaries", "images"] = "helpfulness"
    """Built-in criterion, used if --criterion is not set."""
    template: str | None = None
    """A file with a custom prompt template for the judge. The label is read after its last line."""
    server: str | None = None
    """Base URL of an OpenAI-compatible server that runs the judge, such as http://localhost:8000/v1."""
    concurrency: PositiveInt = 8
    """Maximum number of concurrent requests to the server."""
    timeout: PositiveFloat = 120.0
    """Request timeout in seconds. A request that times out is retried."""
    request_fields: tuple[str, ...] = ()
    """Extra fields of each request body, as KEY=VALUE with a JSON value. In Python, also a dict."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.get_request_fields() and self.server is None:
            self.raise_invalid_option("request_fields", "used with --server")
        if self.criterion is not None and not self.criterion.strip():
            self.raise_invalid_option("criterion", "a sentence")
        _validate_server_url("server", self.server)

    def get_request_fields(self) -> dict[str, Any]:
        return parse_key_values("request_fields", self.request_fields)

    def require_defaults(self, config_class: type, expected: str) -> None:
        """Raise ConfigError if an option that `config_class` declares is set, where it has no effect."""
        for name in config_class.__annotations__:
            if getattr(self, name) != getattr(config_class, name):
                self.raise_invalid_option(name, expected)


@dataclass(frozen=True, kw_only=True)
class DecodingConfig(TextConfig):
    help_group = "Sampling"

    group_size: PositiveInt = 1
    """Number of completions per prompt."""
    max_new_tokens: PositiveInt = 256
    """Maximum number of tokens per completion."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature; 0 is greedy decoding."""
    top_p: PositiveFraction = 1.0
    """Nucleus sampling threshold; 1 disables it."""
    top_k: NonNegativeInt = 0
    """Sample from the k most probable tokens; 0 disables it."""
    stop: tuple[str, ...] = ()
    """Stop strings, in addition to the model's stop tokens."""
    rollout_server: str | None = None
    """Base URL of a vLLM server that serves --model, and generates the completions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_server_url("rollout_server", self.rollout_server)
        if not all(self.stop):
            self.raise_invalid_option("stop", "strings that are not empty")


@dataclass(frozen=True, kw_only=True)
class ToolOptions(Config):
    help_group = "Tools and environments"

    tools: tuple[Any, ...] = ()
    """Functions that the model may call, as FILE.py:FUNCTION or MODULE:FUNCTION."""
    environment: Any = None
    """FILE.py:CLASS, with one instance per episode. Its public methods are tools."""
    max_turns: PositiveInt = 10
    """Maximum assistant turns per episode. --max-new-tokens limits each turn."""
    tool_timeout: PositiveFloat = 30.0
    """Timeout in seconds for each call of a tool or of an environment's method."""
    max_tool_tokens: PositiveInt = 1024
    """Maximum tokens per tool result. The middle of a longer one is omitted."""
    success_threshold: float = 1.0
    """An episode succeeds if its environment's reward, or else the first reward, is at least this."""

    @property
    def tool_specs(self) -> list[Any]:
        return list(self.tools) if isinstance(self.tools, tuple | list) else [self.tools]

    @property
    def uses_tools(self) -> bool:
        return bool(self.tool_specs) or self.environment is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in () if self.uses_tools else ToolOptions.__annotations__.keys() - {"tools"}:
            if getattr(self, name) != getattr(ToolOptions, name):
                self.raise_invalid_option(name, "used with --tools or --environment")


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(ToolOptions, JudgeOptions, RewardOptions, DecodingConfig):
    """The options of the commands that sample completions and score them with rewards."""

    help_group = "Rewards"

    reward: tuple[Any, ...] = ()
    """A reward-model run, a classifier, FILE.py:FUNCTION, MODULE:FUNCTION, math or judge:MODEL."""
    label: str | None = None
    """For a multi-class classifier, the class whose probability is the reward."""
    rubric: Any = None
    """Weighted criteria that judge:MODEL checks: a file or a column name. In Python, also a list."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not any(str(spec).startswith(JUDGE_PREFIX) for spec in self.rewards):
            self.require_defaults(JudgeOptions, f"used with --reward {JUDGE_PREFIX}MODEL")
            if self.rubric is not None:
                self.raise_invalid_option("rubric", f"used with --reward {JUDGE_PREFIX}MODEL")
        for name in ("criterion", "preset", "template") if self.rubric is not None else ():
            if getattr(self, name) != getattr(JudgeOptions, name):
                self.raise_invalid_option(name, "omitted with --rubric, which has its own criteria")


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(DecodingConfig):
    help_group = "Sampling"

    seed: NonNegativeInt = 0
    """Random seed for sampling."""
    max_length: PositiveInt | None = None
    """Maximum tokens in a prompt and its completion. By default the model's context length."""
    precision: Precision = "auto"
    """Compute dtype."""


@dataclass(frozen=True, kw_only=True)
class SampleConfig(InferenceConfig, SamplingConfig):
    """Sample completions for each prompt, and optionally score them or keep the best of n."""

    help_group = "Rewards"

    out: str | Path
    """The output JSONL file."""
    best: bool = False
    """Best-of-n: write only the completion with the highest reward for each prompt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.best and not self.rewards and self.environment is None:
            self.raise_invalid_option("best", "used with --reward")


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(TrainConfig, SamplingConfig):
    help_group = "Online RL"
    requires_reward: ClassVar[bool] = True

    epochs: PositiveInt | None = None  # type: ignore[assignment]
    """Number of epochs over the prompts. By default 1, or as many as give 30 rollouts."""
    eval_fraction: Fraction | None = None
    """Fraction of the prompts to hold out; 0 disables evaluation. By default 0.1, up to 200 prompts."""
    group_size: PositiveInt = 4
    temperature: PositiveFloat = 1.0
    """Sampling temperature."""
    beta: NonNegativeFloat | None = None
    """KL penalty coefficient. By default 0.02 for a learned reward (grpo: 0.05), and otherwise 0."""
    updates: PositiveInt = 1
    """Optimizer steps per rollout."""
    cut_penalty: NonNegativeFloat = 0.0
    """Penalty subtracted from the reward of a completion that the token limit truncated."""
    max_staleness: NonNegativeInt = 0
    """With --rollout-server: the number of rollouts that are generated ahead, during training."""

    @property
    def has_reward(self) -> bool:
        return bool(self.rewards) or self.environment is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_staleness and self.rollout_server is None:
            self.raise_invalid_option("max_staleness", "used with --rollout-server")
        if self.requires_reward and not self.has_reward:
            raise ConfigError(
                "--reward is missing. Pass a reward-model run, a classifier, FILE.py:FUNCTION, "
                "MODULE:FUNCTION, math or judge:MODEL."
            )


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(OnlineConfig):
    """Train with Group Relative Policy Optimization (GRPO)."""

    help_group = "GRPO"

    batch_size: PositiveInt = 8
    group_size: PositiveInt = 8
    variant: Literal["dapo", "gspo", "cispo", "dr-grpo"] = "dapo"
    """The policy loss, and how it is averaged."""
    advantage: Literal["standardised", "mean", "leave-one-out"] | None = None
    """Advantage estimator. By default the reward's z-score in its group, and `mean` for dr-grpo."""
    clip: PositiveFloat | None = None
    """The probability ratio is clipped below at 1 - clip. By default 0.2, and 0.0003 for gspo."""
    clip_high: PositiveFloat | None = None
    """The ratio is clipped above at 1 + clip_high. By default --clip; 0.0004 for gspo, and 4 for cispo."""
    resample: NonNegativeInt = 0
    """Dynamic sampling (DAPO): maximum rounds of replacing the groups whose rewards are all equal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size < 2 and self.has_reward:
            self.raise_invalid_option("group_size", "at least 2, since advantages are relative to the group")
        if self.variant == "cispo" and self.clip is not None:
            self.raise_invalid_option("clip", "omitted with --variant cispo, which has only --clip-high")


@dataclass(frozen=True, kw_only=True)
class DistillConfig(GRPOConfig):
    """Distill a teacher on-policy, by the reverse KL divergence on the student's own samples."""

    help_group = "Distillation"
    requires_reward: ClassVar[bool] = False

    teacher: str | Path
    """A model with the student's tokenizer, or the name of a model on --teacher-server."""
    teacher_server: str | None = None
    """Base URL of a vLLM server that serves --teacher."""
    teacher_weight: PositiveFloat = 1.0
    """With --reward: the weight of the KL divergence from the teacher, which is added to the GRPO loss."""
    batch_size: PositiveInt = 16
    group_size: PositiveInt = 4
    beta: NonNegativeFloat | None = None
    """Coefficient of a KL penalty toward the initial student. By default 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_server_url("teacher_server", self.teacher_server)
        reward_options = ("teacher_weight", "cut_penalty", "resample", "variant", "advantage")
        for name in () if self.has_reward else reward_options:
            if getattr(self, name) != getattr(DistillConfig, name):
                self.raise_invalid_option(name, "used with --reward")
        for name in ("temperature", "top_p", "top_k") if self.teacher_server else ():
            if getattr(self, name) != getattr(DistillConfig, name):
                self.raise_invalid_option(
                    name,
                    "omitted with --teacher-server, since it would bias the estimate of the KL divergence",
                )


@dataclass(frozen=True, kw_only=True)
class ValueConfig(OnlineConfig):
    help_group = "Online RL"

    value_weight: NonNegativeFloat = 0.1
    """Value loss coefficient."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ValueConfig):
    """Train with Proximal Policy Optimization (PPO), with a value head and a per-token KL penalty."""

    help_group = "PPO"

    surrogate: Literal["clip", "penalty"] = "clip"
    """Surrogate objective: a clipped probability ratio, or an adaptive KL penalty."""
    clip: PositiveFloat = 0.2
    """Clip range for the probability ratio and for the value function."""
    target_kl: PositiveFloat | None = None
    """Adapt --beta to hold this KL divergence from the reference model, in nats per completion."""
    gamma: Fraction = 1.0
    """Discount factor per token."""
    gae_lambda: Fraction = 1.0
    """Lambda of generalized advantage estimation (GAE); 1 gives Monte Carlo returns."""
    whiten: bool = True
    """Normalize each rollout's advantages to mean 0 and standard deviation 1."""
    pretrain_data: Any = None
    """Documents or conversations whose language-modeling loss is added (PPO-ptx)."""
    pretrain_weight: NonNegativeFloat = 1.0
    """Weight of the loss on --pretrain-data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_kl and self.beta == 0:
            self.raise_invalid_option("beta", "above 0 for --target-kl to adapt it")


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(ValueConfig):
    """Train with REINFORCE, with a learned value baseline."""

    temperature: PositiveFloat = 0.9
    beta: Fraction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.updates != 1:
            self.raise_invalid_option("updates", "1, since REINFORCE has no off-policy correction; ppo has")
