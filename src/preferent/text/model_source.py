"""Resolves a model reference: a Hub name, a directory, an adapter or an earlier run."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from hashlib import sha256
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from preferent.commands import format_missing_extra
from preferent.common import atomic_io
from preferent.errors import DependencyError, ModelError
from preferent.runs.adapter_base import BASE_FILENAME, list_model_versions, resolve_base
from preferent.runs.pretrained import (
    ModelLocation,
    describe_load_error,
    resolve_model,
    suppress_library_logging,
)

ADAPTER_KEY_PREFIX = "base_model.model."

_WEIGHT_FILENAMES = ("model.safetensors", "model.safetensors.index.json")
_CLASSIFIER_SUFFIX = "ForSequenceClassification"
_CLASSIFIER_OUTPUT_KEY = re.compile(r"(score|classifier)(\.out_proj)?\.weight")
_SUPPORTED_TASK_TYPES = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS")
# These act in `PeftModel.forward`, on inputs or on routing arguments, and not inside the model's layers.
_UNSUPPORTED_PEFT_TYPES = ("ADAPTION_PROMPT", "CPT", "POLY", "XLORA")


class ModelSource:
    """A model's configuration and tokenizer, and the names under which its weights load.

    A Hub name is resolved to a commit once, so its files are consistent, and cached ones need no request.
    For an adapter, `base_name` and `base_location` are those of its base model. `quantize` is the
    quantization to apply while loading, and is None for a checkpoint that is quantized already.
    """

    def __init__(
        self, model: str | PathLike[str], trust_remote_code: bool = False, quantize: str | None = None
    ) -> None:
        self.display_name = str(model)
        self.trust_remote_code = trust_remote_code
        self.adapter_config: dict[str, Any] | None = None
        self.original_chat_template: Any = None
        self._tokenizer: Any = None
        with self.translate_load_errors():
            self.location = self.base_location = resolve_model(model, ("adapter_config.json", "config.json"))
            if adapter_config_path := self.location.find_file("adapter_config.json"):
                self.adapter_config = adapter_config = atomic_io.read_json(adapter_config_path)
                self._validate_adapter(adapter_config)
                self.base_location = self._resolve_adapter_base(adapter_config)
            self.name, self.base_name = self.location.name, self.base_location.name
            self.commits = dict([self.location, self.base_location])
            self.config = AutoConfig.from_pretrained(self.base_name, **self.get_load_options(self.base_name))
            if self.adapter_config:
                self._configure_classifier_adapter(self.adapter_config)
        self.quantize = None if getattr(self.config, "quantization_config", None) else quantize
        if self.quantize and not find_spec("bitsandbytes"):
            missing = ModuleNotFoundError(name="bitsandbytes")
            raise DependencyError(format_missing_extra(missing, "quantize"))

    def find_file(self, name: str, filename: str) -> str | None:
        """Return the path of `filename` in `name`, which is `self.name` or `self.base_name`, or None."""
        path = ModelLocation(name, self.commits[name]).find_file(filename)
        return str(path) if path else None

    def find_inherited_file(self, filename: str) -> Path | None:
        """Return the adapter's file of this name, or else its base's."""
        with self.translate_load_errors():
            path = self.location.find_file(filename)
            return path or (self.base_location.find_file(filename) if self.adapter_config else None)

    def get_load_options(self, name: str) -> dict[str, Any]:
        """Return the keywords of `from_pretrained` for `name`, which is `self.name` or `self.base_name`."""
        return {"revision": self.commits[name], "trust_remote_code": self.trust_remote_code}

    @contextmanager
    def translate_load_errors(self) -> Iterator[None]:
        try:
            with suppress_library_logging():
                yield
        except ImportError as error:
            hint = "Install the package that it needs."
            raise DependencyError(describe_load_error(self.display_name, error, hint)) from error
        except (OSError, ValueError, SafetensorError) as error:
            hint = (
                "Use a Hub name, a model directory with safetensors weights, or a finished run. "
                "A model with custom code needs --trust-remote-code."
            )
            raise ModelError(describe_load_error(self.display_name, error, hint)) from error

    def get_tokenizer(self) -> Any:
        """The tokenizer is cached, so that the loaders see the tokens that a `ChatRenderer` adds."""
        if self._tokenizer is None:
            with self.translate_load_errors():
                name = self.name if self.find_file(self.name, "tokenizer_config.json") else self.base_name
                tokenizer = AutoTokenizer.from_pretrained(
                    name, config=self.config, **self.get_load_options(name)
                )
                if len(tokenizer) <= len(tokenizer.all_special_tokens):
                    raise ValueError("it has no tokenizer files.")
            # Some multimodal models store their template for the processor only.
            needs_template = self.is_multimodal and not tokenizer.chat_template
            if needs_template and (path := self.find_inherited_file("chat_template.json")):
                tokenizer.chat_template = atomic_io.read_json(path).get("chat_template")
            self._tokenizer, self.original_chat_template = tokenizer, tokenizer.chat_template
        return self._tokenizer

    def require_safetensors(self) -> None:
        """Without this check, transformers would unpickle an adapter, or ask the Hub to convert a model."""
        with self.translate_load_errors():
            _require_weights(self.base_location, *_WEIGHT_FILENAMES)

    def get_adapter_weights_path(self) -> Path:
        with self.translate_load_errors():
            return _require_weights(self.location, "adapter_model.safetensors")

    def list_weight_files(self) -> list[Path]:
        """Return the base model's safetensors files."""
        path = _require_weights(self.base_location, *_WEIGHT_FILENAMES)
        if path.suffix == ".safetensors":
            return [path]
        filenames = sorted(set(atomic_io.read_json(path)["weight_map"].values()))
        return [_require_weights(self.base_location, filename) for filename in filenames]

    def relocate_base(self, record: dict[str, Any]) -> None:
        """Follow a local base whose run was extended since `record` (from `describe_base`) was taken."""
        if record["weights_fingerprint"]:
            self.base_location = resolve_base(self.display_name, record)
            self.base_name = self.base_location.name
            self.commits[self.base_name] = None

    @cached_property
    def adapter_shapes(self) -> dict[str, list[int]]:
        """The shapes of the adapter's tensors, by their names inside the base model."""
        if not self.adapter_config:
            return {}
        with self.translate_load_errors(), safe_open(self.get_adapter_weights_path(), "pt") as file:
            keys = file.keys()
            return {key.removeprefix(ADAPTER_KEY_PREFIX): file.get_slice(key).get_shape() for key in keys}

    def require_language_model(self, command: str) -> None:
        if self.is_classifier or not self.is_causal:
            architecture = (self.config.architectures or [self.config.model_type])[0]
            raise ModelError(
                f"`{command}` needs a causal language model, and {self.display_name} is a {architecture}."
            )

    @property
    def is_multimodal(self) -> bool:
        """Whether the checkpoint wraps a text decoder together with other towers, such as one for vision."""
        model_type = self.config.model_type
        wrapper_name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
        if not wrapper_name or self.config.is_encoder_decoder or self.config.get_text_config() is self.config:
            return False
        architecture = (self.config.architectures or [wrapper_name])[0]
        text_only_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        return architecture == wrapper_name or architecture != text_only_name

    @property
    def is_causal(self) -> bool:
        model_type = self.config.model_type
        if self.config.is_encoder_decoder or model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return False
        remote_classes = getattr(self.config, "auto_map", {})
        return (
            model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            or "AutoModelForCausalLM" in remote_classes
            or self.is_multimodal
        )

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith(_CLASSIFIER_SUFFIX) for name in self.config.architectures or ())

    @property
    def has_reward_head(self) -> bool:
        return self.is_classifier and self.config.num_labels == 1

    @property
    def hidden_size(self) -> int:
        return int(self.config.get_text_config().hidden_size)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the Hub commits, and of samples of the local weight files, with any `quantize`."""
        versions = filter(None, [*self.commits.values(), self.quantize])
        return _fingerprint_files(versions, dict.fromkeys([self.base_name, self.name]))

    def _validate_adapter(self, adapter_config: dict[str, Any]) -> None:
        peft_type, task_type = adapter_config.get("peft_type"), adapter_config.get("task_type")
        if adapter_config.get("alora_invocation_tokens"):
            description = "an activated LoRA adapter"
        elif "num_virtual_tokens" in adapter_config or peft_type in _UNSUPPORTED_PEFT_TYPES:
            description = f"a {peft_type} adapter"
        elif task_type not in _SUPPORTED_TASK_TYPES:
            description = f"an adapter with task_type={task_type}"
        elif not peft_type or not adapter_config.get("base_model_name_or_path"):
            raise ModelError(
                f"Set peft_type and base_model_name_or_path in {self.display_name}'s adapter_config.json."
            )
        else:
            return
        raise ModelError(
            f"{self.display_name} is {description}, which is not supported. Use its base model, or an "
            "adapter that changes the weights of a language model or a sequence classifier, such as LoRA."
        )

    def _resolve_adapter_base(self, adapter_config: dict[str, Any]) -> ModelLocation:
        record = {
            "base": adapter_config["base_model_name_or_path"],
            "revision": adapter_config.get("revision"),
        }
        if path := self.location.find_file(BASE_FILENAME):
            record = atomic_io.read_json(path) | record
        elif directory := _find_base_by_run_fingerprint(Path(self.location.name), Path(record["base"])):
            return ModelLocation(str(directory))
        return resolve_base(self.display_name, record)

    def _configure_classifier_adapter(self, adapter_config: dict[str, Any]) -> None:
        """Make `config` describe the classifier, if the adapter turns its base into one."""
        shapes = self.adapter_shapes
        label_counts = [shapes[key][0] for key in shapes if _CLASSIFIER_OUTPUT_KEY.fullmatch(key)]
        base_class = (adapter_config.get("auto_mapping") or {}).get("base_model_class", "")
        if not (
            label_counts
            or adapter_config.get("task_type") == "SEQ_CLS"
            or base_class.endswith(_CLASSIFIER_SUFFIX)
        ):
            return
        config = self.config
        config.architectures = [
            MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(
                config.model_type, f"Model{_CLASSIFIER_SUFFIX}"
            )
        ]
        if label_counts:
            config.num_labels = label_counts[0]
            # The base's mean does not describe the adapter's scores.
            vars(config).pop("mean_score", None)
        # peft saves no model config, so the pad token of training survives only in the adapter's tokenizer.
        text_config = config.get_text_config()
        has_tokenizer = self.location.find_file("tokenizer_config.json")
        if has_tokenizer and getattr(text_config, "pad_token_id", None) is None:
            text_config.pad_token_id = self.get_tokenizer().pad_token_id


def _require_weights(location: ModelLocation, *filenames: str) -> Path:
    for filename in filenames:
        if path := location.find_file(filename):
            return path
    raise ValueError(f"{location.name} has no {filenames[0]}, and pickled weights are never opened.")


def _fingerprint_files(versions: Iterable[str], directories: Iterable[str | Path]) -> str:
    digest = sha256("".join(versions).encode())
    for directory in map(Path, directories):
        for path in sorted(directory.glob("*.safetensors")):
            file_size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, file_size, max(file_size // 256, 4096)):
                    file.seek(offset)
                    digest.update(file.read(4096))
    return digest.hexdigest()[:32]


def _find_base_by_run_fingerprint(adapter_directory: Path, base_directory: Path) -> Path | None:
    """A version-1 adapter has no `base.json`, but its run recorded the fingerprint of its base."""
    if not (adapter_directory.is_absolute() and base_directory.is_absolute()):
        return None
    for run_directory in adapter_directory.parents[:2]:
        if (run_directory / "metrics.jsonl").is_file() and (run_directory / "config.json").is_file():
            expected = atomic_io.read_json(run_directory / "config.json").get("fingerprints", {}).get("model")
            versions = list_model_versions(base_directory)
            return next((path for path in versions if _fingerprint_files((), [path]) == expected), None)
    return None
