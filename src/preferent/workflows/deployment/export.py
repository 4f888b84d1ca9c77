"""`export`: write a trained model in the form that a server loads, and optionally upload it."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from preferent.common import atomic_io
from preferent.common.logging_setup import is_main_process
from preferent.errors import RunDirectoryError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.workflows.deployment import gguf, model_files, run_models
from preferent.workflows.deployment.config import ExportConfig
from preferent.workflows.deployment.hub import HubRepository

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export_model(config: ExportConfig) -> Path:
    output_directory = Path(config.out).expanduser()
    if not is_main_process():
        return output_directory
    _validate_output_directory(output_directory)
    converter = gguf.find_converter(config.llama_cpp) if config.format == "gguf" else None
    if config.step is None:
        source = resolve_source(config.model, config.trust_remote_code)
    else:
        source = run_models.resolve_step(config.model, config.step, config.trust_remote_code)
    if converter:
        source.require_language_model("export --format gguf")
    renderer, card = ChatRenderer(source), run_models.load_model_card(source)
    repository = None if config.push_to_hub is None else HubRepository(config.push_to_hub, config.public)

    dtype = _DTYPES.get(config.dtype)
    with atomic_io.write_atomically(output_directory.resolve()) as directory:
        if source.adapter_config and not _should_merge(source, config):
            model_files.write_adapter(source, renderer, dtype, directory)
        else:
            dtype = dtype or run_models.find_base_dtype(source)
            logger.info(f"Writing the weights in {str(dtype).removeprefix('torch.')}.")
            if converter:
                _write_gguf(source, renderer, dtype, converter, directory)
            else:
                model_files.write_full_model(source, renderer, dtype, directory)
        card.save(directory)
    if repository:
        repository.upload_directory(output_directory)
    return output_directory


def _validate_output_directory(directory: Path) -> None:
    for path in (directory, *directory.parents):
        if path.is_file():
            raise RunDirectoryError(f"--out {directory}: {path} is a file. Name a new directory.")
    if directory.exists() and any(directory.iterdir()):
        raise RunDirectoryError(f"--out {directory} is not empty. Delete it, or name a new directory.")
    if directory.resolve() == Path.cwd():
        raise RunDirectoryError(f"--out {directory} is the working directory. Name a new directory.")


def _should_merge(source: ModelSource, config: ExportConfig) -> bool:
    if config.merge or config.format == "gguf":
        return True
    if not run_models.has_local_base(source):
        return False
    if config.merge is None:
        logger.info("The adapter is merged, since its base model is local. --no-merge exports it alone.")
        return True
    logger.warning(
        "The exported adapter does not name its local base model. To load it on its own, set "
        "base_model_name_or_path in its adapter_config.json."
    )
    return False


def _write_gguf(
    source: ModelSource, renderer: ChatRenderer, dtype: torch.dtype, converter: list[str], directory: Path
) -> None:
    if source.is_multimodal:
        logger.warning("The GGUF file holds only the language model, so it does not accept images.")
    directory.mkdir()
    (directory / "Modelfile").write_text(gguf.render_modelfile(renderer), encoding="utf-8")
    with TemporaryDirectory(dir=directory.parent) as temporary_directory:
        # The converter derives `general.name` from the name of the directory that it reads.
        model_directory = Path(temporary_directory, directory.name)
        model_files.write_full_model(source, renderer, dtype, model_directory)
        gguf.convert_to_gguf(converter, model_directory, dtype, directory / gguf.GGUF_FILENAME)
