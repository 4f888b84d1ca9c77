"""The recipe of `align`: top-level settings, and a table of options for each stage."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NoReturn

from preferent.common.config import Config, PositiveFraction, PositiveInt
from preferent.errors import ConfigError, UserError
from preferent.text import config as text_config
from preferent.text.judges.config import JudgeConfig
from preferent.workflows.config import HUMAN_JUDGE, EvalConfig

STAGE_CONFIGS: dict[str, Any] = {
    "sft": text_config.SFTConfig,
    "sample": text_config.SampleConfig,
    "judge": JudgeConfig,
    "reward": text_config.RewardConfig,
    "dpo": text_config.DPOConfig,
    "grpo": text_config.GRPOConfig,
    "ppo": text_config.PPOConfig,
    "reinforce": text_config.ReinforceConfig,
    "eval": EvalConfig,
}
_REQUIRED_KEYS = ("model", "prompts")
# Top-level keys that apply to every stage that has the option.
_SHARED_KEYS = (
    "seed", "precision", "trust_remote_code", "quantize", "lora_rank", "lora_alpha", "lora_targets",
    "max_new_tokens", "stop", "chat_template", "template_kwargs", "system_prompt",
)  # fmt: skip
# Top-level keys that belong to the table [judge].
_JUDGE_KEYS = ("criterion", "preset", "server", "request_fields", "human_labels", "label", "port")
_PATH_KEYS = {
    "model", "prompts", "data", "eval_data", "human_labels", "examples", "template", "judge", "baseline",
}  # fmt: skip
# The pipeline sets these options, so a stage's table may hold only those in `_EXTRA_STAGE_KEYS`.
_RESERVED_KEYS = {"model", "data", "out", "reward", "reward_weights", "best", "pointwise"}
_EXTRA_STAGE_KEYS = {"sft": {"data"}, "judge": {"model", *_JUDGE_KEYS}, "reward": {"model"}}


@dataclass(frozen=True, kw_only=True)
class Recipe(Config):
    """`shared` holds the options for all stages, and `tables` those of each stage, by its name."""

    model: str
    prompts: Any
    columns: tuple[str, ...] = ()
    method: Literal["dpo", "reinforce", "ppo", "grpo"] = "dpo"
    direct: bool = False
    rounds: PositiveInt = 1
    eval_fraction: PositiveFraction | None = None
    shared: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        # Some shared options are used before any stage has validated them. GRPOConfig has them all.
        text_config.GRPOConfig(model=self.model, data=self.prompts, reward=("math",), out="", **self.shared)
        if "model" not in self.tables.get("judge", {}):
            raise ConfigError('there is no judge. Add judge = "MODEL", or judge = "people".')
        if self.direct and (self.method == "dpo" or self.judge == HUMAN_JUDGE):
            raise ConfigError(
                "direct = true needs a model as the judge, and the method reinforce, ppo or grpo."
            )
        if "sft" in self.tables and "data" not in self.tables["sft"]:
            raise ConfigError("[sft] needs data, a file of demonstrations.")
        used_stages = {"sft", "sample", "judge", "eval", self.method}
        if self.trains_reward:
            used_stages.add("reward")
        if unused_stages := self.tables.keys() - used_stages:
            raise ConfigError(
                f"[{min(unused_stages)}] would not be used by this method. Remove it, or change the method."
            )

    def raise_invalid_option(self, name: str, expected: str) -> NoReturn:
        raise ConfigError(f"{name} is {getattr(self, name)!r}, and must be {expected}.")

    @property
    def judge(self) -> Any:
        return self.tables["judge"]["model"]

    @property
    def trains_reward(self) -> bool:
        return self.method != "dpo" and not self.direct

    @property
    def server_urls(self) -> list[str]:
        """The distinct servers of all stages, the judge's first."""
        tables = [self.tables["judge"], *self.tables.values()]
        return list(dict.fromkeys(table["server"] for table in tables if table.get("server")))

    def to_dict(self) -> dict[str, Any]:
        """Return the entry "recipe" of the run's `config.json`."""
        return {
            "model": self.model,
            "prompts": self.prompts,
            "columns": self.columns,
            "method": self.method,
            "direct": self.direct,
            "rounds": self.rounds,
            "eval_fraction": self.eval_fraction,
            "shared": self.shared,
            "tables": self.tables,
        }

    def get_judge_options(self, *names: str) -> dict[str, Any]:
        """Return those of the options `names` that the table [judge] sets."""
        return {name: value for name, value in self.tables["judge"].items() if name in names}

    def build_stage_config(
        self, stage: str, defaults: Mapping[str, Any] | None = None, **overrides: Any
    ) -> Any:
        """In rising precedence: the shared options, `defaults`, the stage's table, and `overrides`."""
        config_type = STAGE_CONFIGS[stage]
        option_names = get_option_names(config_type)
        options = {**self.shared, **(defaults or {}), **self.tables.get(stage, {})}
        options = {name: value for name, value in options.items() if name in option_names}
        try:
            return config_type(**options | overrides)
        except UserError as error:
            raise ConfigError(f"In the recipe's [{stage}]: {error}") from error


def read_recipe(source: Any) -> Recipe:
    """Read and validate a recipe from the path of a TOML file, or from a mapping."""
    if isinstance(source, Mapping):
        name, base_directory, content = "The recipe", None, source
    else:
        path = Path(source).expanduser()
        name, base_directory = os.fspath(source), path.parent
        try:
            content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"{name} is not a readable TOML file: {error}") from error
    try:
        return _parse_recipe(_normalize_table(content, base_directory))
    except UserError as error:
        raise ConfigError(f"{name}: {error}") from error


def get_option_names(config_type: Any) -> set[str]:
    return {option.name for option in fields(config_type)}


def _parse_recipe(content: dict[str, Any]) -> Recipe:
    recipe_keys = get_option_names(Recipe) - {"shared", "tables"}
    _validate_keys(content, {*recipe_keys, *_SHARED_KEYS, *_JUDGE_KEYS, *STAGE_CONFIGS}, "at the top level")
    for key in _REQUIRED_KEYS:
        if key not in content:
            raise ConfigError(f'there is no {key}. Add {key} = "..." at the top level.')
    judge_table = content.get("judge", {})
    if not isinstance(judge_table, dict):
        judge_table = {"model": judge_table}
    content["judge"] = {key: content[key] for key in _JUDGE_KEYS if key in content} | judge_table
    tables = {stage: content[stage] for stage in STAGE_CONFIGS if stage in content}
    for stage, table in tables.items():
        if not isinstance(table, dict):
            raise ConfigError(f"{stage} must be a table of options, under the heading [{stage}].")
        allowed_keys = get_option_names(STAGE_CONFIGS[stage]) - _RESERVED_KEYS
        _validate_keys(table, allowed_keys | _EXTRA_STAGE_KEYS.get(stage, set()), f"in [{stage}]")
    shared = {key: content[key] for key in _SHARED_KEYS if key in content}
    return Recipe(
        **{key: content[key] for key in recipe_keys if key in content}, shared=shared, tables=tables
    )


def _normalize_table(table: Mapping[str, Any], base_directory: Path | None) -> dict[str, Any]:
    """Replace hyphens in keys with underscores, and resolve the paths that exist in `base_directory`."""
    normalized = {}
    for key, value in table.items():
        key = key.replace("-", "_")
        if isinstance(value, Mapping) and key in STAGE_CONFIGS:
            value = _normalize_table(value, base_directory)
        elif isinstance(value, str | os.PathLike) and key in _PATH_KEYS:
            value = _resolve_path(os.fspath(value), base_directory)
        normalized[key] = value
    return normalized


def _resolve_path(value: str, base_directory: Path | None) -> str:
    if base_directory is None or value in (HUMAN_JUDGE, ""):
        return value
    file_path = base_directory / value.partition(":")[0]  # A reward function is FILE.py:FUNCTION.
    return str((base_directory / value).resolve()) if os.path.exists(file_path) else value  # noqa: PTH110


def _validate_keys(table: Mapping[str, Any], allowed_keys: set[str], location: str) -> None:
    for key in table:
        if key in allowed_keys:
            continue
        hint = f"Choose from {', '.join(sorted(allowed_keys))}."
        if close_matches := get_close_matches(key, allowed_keys, 1):
            hint = f"Did you mean {close_matches[0]}?"
        raise ConfigError(f"{key} cannot be set {location}. {hint}")
