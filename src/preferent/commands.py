"""A command pairs a config class with the function that runs it, which is imported on the first call."""

from collections.abc import Callable, Collection
from difflib import get_close_matches
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any

from preferent.common.config import format_cli_flag
from preferent.common.hub_commits import pin_commits, read_stored_commits
from preferent.common.imports import share_user_files
from preferent.common.out_of_memory import is_out_of_memory
from preferent.common.output_manifest import record_output
from preferent.errors import ConfigError, DependencyError, TrainingError

# Building their config classes would be a third of the time that --help takes.
LAZY_COMMAND_GROUPS = ("behavior", "control", "image")

_MEMORY_HINTS = {
    "token_budget": "a smaller value stores fewer activations, with the same result.",
    "images_at_once": "a smaller value stores fewer activations, with the same result.",
    "activation_checkpointing": "recomputes activations in the backward pass, with the same result.",
    "shard": "under torchrun, shards the model across devices, with the same result.",
    "lora_rank": "16 trains a LoRA adapter, with about a seventh of the memory. It needs a new --out.",
    "max_length": "truncates long rows. It needs a new --out.",
}
# What TRL and transformers call our options.
_OPTION_SYNONYMS = {
    "learning_rate": "lr",
    "output_dir": "out",
    "model_name_or_path": "model",
    "train_dataset": "data",
    "dataset_name": "data",
    "eval_dataset": "eval_data",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
    "lr_scheduler_type": "schedule",
    "warmup_ratio": "warmup",
    "warmup_steps": "warmup",
    "save_steps": "save_every",
    "report_to": "tracker",
    "bf16": "precision",
    "gradient_checkpointing": "activation_checkpointing",
    "peft_config": "lora_rank",
    "lora_r": "lora_rank",
    "loss_type": "variant",
    "reward_funcs": "reward",
    "num_generations": "group_size",
    "num_iterations": "updates",
    "epsilon": "clip",
    "epsilon_high": "clip_high",
    "vllm_server_base_url": "rollout_server",
    "teacher_model": "teacher",
    "max_completion_length": "max_new_tokens",
    "chat_template_kwargs": "template_kwargs",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "max_turns",
}


def import_command_group(name: str) -> ModuleType:
    if name not in LAZY_COMMAND_GROUPS:
        raise AttributeError(f"module 'preferent' has no attribute {name!r}")
    return import_module(f"preferent.{name}")


def suggest_option(unknown_name: str, option_names: Collection[str]) -> str | None:
    if (synonym := _OPTION_SYNONYMS.get(unknown_name)) in option_names:
        return synonym
    return next(iter(get_close_matches(unknown_name, option_names, 1)), None)


class Command[**Options]:
    """Takes the fields of `config` as keywords, and passes the config to `function`.

    `function` is "module:name", relative to this package. `extra` is the optional dependency group that it
    needs, and `positional` names the one option that may be given without its keyword.
    """

    def __init__(
        self, config: Callable[Options, Any], function: str, *, extra: str = "", positional: str = ""
    ) -> None:
        self.config, self.positional = config, positional
        self._function, self._extra = function, extra
        self.__doc__, self.__signature__ = config.__doc__, signature(config)

    def __call__(self, *args: Options.args, **options: Options.kwargs) -> Any:
        keywords: dict[str, Any] = dict(options)
        if args:
            if len(args) > 1 or not self.positional or self.positional in keywords:
                raise ConfigError("Too many positional arguments. Give each option by its keyword.")
            keywords[self.positional] = args[0]
        self._validate_keywords(keywords)
        return self.run(self.config(**keywords))  # type: ignore[call-arg]

    def import_function(self) -> Callable[[Any], Any]:
        module_name, function_name = self._function.split(":")
        try:
            return getattr(import_module(f"preferent.{module_name}"), function_name)
        except ModuleNotFoundError as error:
            if not self._extra:
                raise
            raise DependencyError(format_missing_extra(error, self._extra)) from error

    def run(self, config: Any) -> Any:
        output_path = getattr(config, "out", None)
        try:
            with (
                pin_commits(read_stored_commits(output_path)),
                record_output(getattr(config, "data", None), output_path),
                share_user_files(),
            ):
                return self.import_function()(config)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(_format_out_of_memory(config)) from error

    def _validate_keywords(self, keywords: Collection[str]) -> None:
        parameters = self.__signature__.parameters
        if unknown_names := [name for name in keywords if name not in parameters]:
            suggestion = suggest_option(unknown_names[0], parameters)
            hint = f"Did you mean {suggestion}?" if suggestion else f"Choose from {', '.join(parameters)}."
            raise ConfigError(f"{unknown_names[0]} is not an option of this command. {hint}")
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        if missing_names := [name for name in required if name not in keywords]:
            raise ConfigError(f"Missing required options: {', '.join(missing_names)}.")


def format_missing_extra(error: ModuleNotFoundError, extra: str) -> str:
    return (
        f"This command needs {error.name}, which comes with the {extra} extra. "
        f'In your clone of preferent, run: pip install ".[{extra}]"'
    )


def _format_out_of_memory(config: Any) -> str:
    hints = [
        f"  {format_cli_flag(name)}: {hint}" for name, hint in _MEMORY_HINTS.items() if hasattr(config, name)
    ]
    return "\n".join(["Out of memory. Close other programs" + (", or try:" if hints else "."), *hints])
