"""Writes a model or an adapter in the Hugging Face format, in a given dtype and without local paths."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from preferent.common import atomic_io
from preferent.errors import ModelError
from preferent.runs.adapter_base import BASE_FILENAME, describe_base
from preferent.runs.pretrained import suppress_library_logging
from preferent.runs.stored_config import PROVENANCE_FILES
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from preferent.text.modeling.embeddings import count_required_rows
from preferent.text.modeling.export import PROCESSOR_FILENAMES, Exporter
from preferent.text.modeling.loading import load_pretrained
from preferent.workflows.deployment.run_models import has_local_base

_PATH_KEY = re.compile(r"(^|_)(path|file|dir)$")


def write_full_model(
    source: ModelSource, renderer: ChatRenderer, dtype: torch.dtype, directory: Path
) -> None:
    """An adapter is merged in fp32, so that each weight is rounded only once."""
    load_dtype = torch.float32 if source.adapter_config else dtype
    model = load_pretrained(source, load_dtype, source.is_classifier, dequantize=True).requires_grad_(False)
    if getattr(model, "hf_quantizer", None):
        raise ModelError(
            f"{source.base_name} is quantized, so it cannot be merged or converted. Use the unquantized "
            "model, or export an adapter with --no-merge."
        )
    if source.adapter_config:
        from preferent.text.modeling import lora  # peft is slow to import.

        peft_model = lora.load_adapter(model, source, count_required_rows(renderer.tokenizer))
        model = lora.merge_adapter(peft_model, source)
        _cast_model(model, dtype)
    _validate_range(model.named_parameters())
    exporter = Exporter(model, source, saves_adapter=False)
    if source.is_classifier:
        exporter.save_classifier(model, directory, renderer, needs_padding=False)
    else:
        exporter.save_language_model(model, directory, renderer)
    _copy_files(source, PROVENANCE_FILES, directory)
    _remove_local_paths(directory)


def write_adapter(
    source: ModelSource, renderer: ChatRenderer, dtype: torch.dtype | None, directory: Path
) -> None:
    """A local base is identified only by the fingerprint of its weights."""
    weights_path = source.get_adapter_weights_path()
    tensors = {
        name: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        for name, tensor in load_file(weights_path).items()
    }
    _validate_range(tensors.items())
    directory.mkdir()
    save_file(tensors, directory / weights_path.name, {"format": "pt"})
    base_name = None if has_local_base(source) else source.base_name
    base_settings = {"base_model_name_or_path": base_name, "revision": source.base_location.commit}
    atomic_io.write_json(directory / "adapter_config.json", (source.adapter_config or {}) | base_settings)
    atomic_io.write_json(directory / BASE_FILENAME, describe_base(source.base_location) | {"base": base_name})
    with suppress_library_logging():
        renderer.tokenizer.save_pretrained(directory)
    processor_filenames = PROCESSOR_FILENAMES if source.is_multimodal else ()
    _copy_files(source, ("generation_config.json", *processor_filenames, *PROVENANCE_FILES), directory)
    _remove_local_paths(directory)


def _cast_model(model: Any, dtype: torch.dtype) -> None:
    """Like `from_pretrained`, keep in fp32 the parameters that the architecture lists."""
    fp32_patterns = list(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        fp32_patterns += model._keep_in_fp32_modules or ()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(re.search(pattern, name) for pattern in fp32_patterns):
            parameter.data = parameter.data.to(dtype)
    for config in filter(None, (getattr(model.config, name, None) for name in model.config.sub_configs)):
        config.dtype = dtype


def _validate_range(tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if tensor.dtype == torch.float16 and tensor.isinf().any():
            raise ModelError(f"The weight {name} overflows fp16. Use --dtype bf16 or fp32.")


def _copy_files(source: ModelSource, filenames: Iterable[str], directory: Path) -> None:
    for filename in filenames:
        if path := source.find_inherited_file(filename):
            shutil.copyfile(path, directory / filename)


def _remove_local_paths(directory: Path) -> None:
    """Configs inherit keys such as `_name_or_path` and `tokenizer_file` from the files that were loaded."""
    for path in directory.glob("*config.json"):
        content = atomic_io.read_json(path)
        if (filtered_content := _filter_path_keys(content)) != content:
            atomic_io.write_json(path, filtered_content)


def _filter_path_keys(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: _filter_path_keys(value)
        for key, value in content.items()
        if key not in ("_name_or_path", "name_or_path")
        and not (_PATH_KEY.search(key) and isinstance(value, str) and PureWindowsPath(value).root)
    }
