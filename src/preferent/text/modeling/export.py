"""Saves a trained model or adapter so that plain transformers or peft loads it."""

import re
import warnings
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from preferent.common import atomic_io
from preferent.errors import ModelError
from preferent.runs.adapter_base import BASE_FILENAME, describe_base
from preferent.runs.pretrained import suppress_library_logging
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from preferent.text.modeling.embeddings import count_embedding_rows, resize_embeddings
from preferent.text.modeling.loading import get_stop_ids

PROCESSOR_FILENAMES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


class Exporter:
    """Created before the first step: it reads the source's other files, and raises if saving would fail."""

    def __init__(self, model: Any, source: ModelSource, saves_adapter: bool) -> None:
        self.base_record = describe_base(source.base_location)
        paths = map(source.find_inherited_file, PROCESSOR_FILENAMES if source.is_multimodal else ())
        self._processor_files = {path.name: path.read_bytes() for path in paths if path}
        copies_unloaded_tensors = (
            not saves_adapter and model.can_generate() and not hasattr(source.config, "quantization_config")
        )
        self._unloaded_tensors = _read_unloaded_tensors(model, source) if copies_unloaded_tensors else {}
        if not saves_adapter:
            _validate_config(model, source)

    def save_adapter(
        self, peft_model: Any, directory: Path, renderer: ChatRenderer, with_embeddings: bool
    ) -> None:
        with suppress_library_logging(), warnings.catch_warnings(action="ignore", category=UserWarning):
            peft_model.save_pretrained(directory, save_embedding_layers=with_embeddings)
        atomic_io.write_json(directory / BASE_FILENAME, self.base_record)
        _save_generation_config(peft_model.get_base_model(), directory, renderer)
        self._save_preprocessors(directory, renderer, renderer.tokenizer)

    def save_language_model(self, model: Any, directory: Path, renderer: ChatRenderer) -> None:
        generation_config, model.generation_config = model.generation_config, GenerationConfig()
        try:
            with suppress_library_logging():
                model.save_pretrained(directory, state_dict=model.state_dict() | self._unloaded_tensors)
        finally:
            model.generation_config = generation_config
        _save_generation_config(model, directory, renderer)
        self._save_preprocessors(directory, renderer, renderer.tokenizer)

    def save_classifier(
        self, model: Any, directory: Path, renderer: ChatRenderer, needs_padding: bool
    ) -> None:
        tokenizer = _assign_pad_token(model, renderer) if needs_padding else renderer.tokenizer
        with suppress_library_logging():
            model.save_pretrained(directory)
        self._save_preprocessors(directory, renderer, tokenizer)

    def _save_preprocessors(self, directory: Path, renderer: ChatRenderer, tokenizer: Any) -> None:
        with suppress_library_logging():
            tokenizer.save_pretrained(directory)
        for filename, content in self._processor_files.items():
            (directory / filename).write_bytes(content)
        renderer.images.save_processor(directory)


def _validate_config(model: Any, source: ModelSource) -> None:
    try:
        with suppress_library_logging(), TemporaryDirectory() as directory:
            deepcopy(model.config).save_pretrained(directory)
    except (ValueError, TypeError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(
            f"transformers would fail to save {source.display_name} after training: {cause}\n"
            "Correct its config.json."
        ) from error


def _save_generation_config(model: Any, directory: Path, renderer: ChatRenderer) -> None:
    """Only the stop tokens change. `save_pretrained` would reject settings that transformers loads."""
    generation_config = deepcopy(model.generation_config)
    generation_config.eos_token_id = sorted(get_stop_ids(model, renderer))
    generation_config.to_json_file(directory / "generation_config.json", keys_to_pop=["compile_config"])


def _read_unloaded_tensors(model: Any, source: ModelSource) -> dict[str, Tensor]:
    """Read the tensors that only inference engines load, such as multi-token prediction layers."""
    loaded_keys = "\n".join(model.state_dict())
    patterns = [
        pattern
        for pattern in model._keys_to_ignore_on_load_unexpected or ()
        if not re.search(pattern, loaded_keys, re.MULTILINE)
    ]
    tensors: dict[str, Tensor] = {}
    with source.translate_load_errors():
        for path in source.list_weight_files() if patterns else ():
            with safe_open(path, "pt") as file:
                keys = [key for key in file.keys() if re.search("|".join(patterns), key)]  # noqa: SIM118
                tensors |= {key: file.get_tensor(key) for key in keys}
    return tensors


def _assign_pad_token(model: Any, renderer: ChatRenderer) -> Any:
    """Return a tokenizer whose pad token is no stop token: a classifier pools the last non-pad token."""
    tokenizer = deepcopy(renderer.tokenizer)
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id)
    unused_ids = [token_id for token_id in candidates if token_id not in {None, *renderer.stop_ids}]
    if unused_ids:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(unused_ids[0])
    else:
        tokenizer.add_special_tokens({"pad_token": "<|padding|>"})
    resize_embeddings(model, max(count_embedding_rows(model), tokenizer.pad_token_id + 1))
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    # Models with learned positions score a left-padded text differently.
    tokenizer.padding_side = "right"
    return tokenizer
