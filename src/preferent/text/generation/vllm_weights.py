"""Sends the weights in training to a vLLM server, through a directory that both can read."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from preferent.distributed.runtime import Runtime, is_sharded
from preferent.errors import ConfigError, ServerError
from preferent.runs.pretrained import suppress_library_logging
from preferent.text.generation.vllm_backend import ServedPolicy
from preferent.text.generation.vllm_client import ModelCard, VLLMClient
from preferent.text.model_source import ADAPTER_KEY_PREFIX

logger = logging.getLogger(__name__)

_LORA_SUFFIXES = (".lora_A.default.weight", ".lora_B.default.weight")


class WeightPublisher(ABC):
    """Every rank makes each call, and rank 0 writes to `directory` and controls the server.

    `card` is the server's base model. Requests may use a version until `max_staleness` + 1 others follow it.
    """

    def __init__(
        self,
        client: VLLMClient,
        card: ModelCard,
        model: Any,
        directory: Path,
        runtime: Runtime,
        max_staleness: int,
    ) -> None:
        self._client, self._card, self._model = client, card, model
        self._directory, self._runtime, self._max_staleness = directory.resolve(), runtime, max_staleness
        # Unique among the jobs that have used the server, and among the starts of this one.
        self._job_id = runtime.distributed.broadcast_object(f"preferent-{uuid4().hex[:12]}")

    def start(self) -> ServedPolicy:
        """Undo any update by a killed process, and return the server's policy before the first update."""
        with self._runtime.distributed.broadcast_errors():
            if self._runtime.distributed.is_main and self._directory.exists():
                self._reset_server()
        return self._publish_initial_weights()

    def publish(self, version: int) -> ServedPolicy:
        name, tensors = f"{self._job_id}-{version}", self._gather_tensors()
        with self._runtime.distributed.broadcast_errors():
            if self._runtime.distributed.is_main:
                self._load_version(self._directory / name, tensors)
        return ServedPolicy(self._get_model_name(name), name, version)

    def close(self) -> None:
        """Return the server to its initial state. It runs no collective, so it is safe after any error."""
        if not self._runtime.distributed.is_main:
            return
        try:
            self._reset_server()
        except ServerError as error:
            logger.warning(f"The rollout server may still hold this run's weights. {error}")
            # The directory itself tells the next start to reset the server.
            self._remove_versions()

    def _gather_tensors(self) -> dict[str, Tensor]:
        self._runtime.join_pending_passes()
        tensors = self._select_tensors()
        if not is_sharded(self._model):
            return tensors
        gathered, dtype = {}, self._runtime.device_config.dtype
        tensor: Any
        for name, tensor in tensors.items():
            full_tensor = tensor.to(dtype).full_tensor() if hasattr(tensor, "full_tensor") else tensor
            if self._runtime.distributed.is_main:
                gathered[name] = full_tensor.cpu()
        return gathered

    def _remove_versions(self) -> None:
        for path in self._directory.glob("*"):
            shutil.rmtree(path, ignore_errors=True)

    @abstractmethod
    def _publish_initial_weights(self) -> ServedPolicy: ...

    @abstractmethod
    def _select_tensors(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def _get_model_name(self, version_name: str) -> str: ...

    @abstractmethod
    def _load_version(self, path: Path, tensors: dict[str, Tensor]) -> None: ...

    @abstractmethod
    def _reset_server(self) -> None:
        """Undo every update of this run, and remove `directory`."""


class AdapterPublisher(WeightPublisher):
    """Each version is a separate adapter, so a rollout in progress keeps the weights that it began with."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loaded_paths: deque[Path] = deque()

    def _publish_initial_weights(self) -> ServedPolicy:
        return self.publish(0)

    def _select_tensors(self) -> dict[str, Tensor]:
        return {
            ADAPTER_KEY_PREFIX + name.removesuffix(".default.weight") + ".weight": parameter.detach()
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad
        }

    def _get_model_name(self, version_name: str) -> str:
        return version_name

    def _load_version(self, path: Path, tensors: dict[str, Tensor]) -> None:
        # The files stay while the adapter is loaded, since the server reads them again after an eviction.
        while len(self._loaded_paths) > self._max_staleness:
            expired_path = self._loaded_paths.popleft()
            self._client.request("/v1/unload_lora_adapter", {"lora_name": expired_path.name})
            shutil.rmtree(expired_path)
        self._model.peft_config["default"].save_pretrained(str(path))
        copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        save_file(copies, path / "adapter_model.safetensors", {"format": "pt"})
        _make_readable(path)
        load_adapter(self._client, path.name, path)
        self._loaded_paths.append(path)

    def _reset_server(self) -> None:
        for card in self._client.list_models():
            if card.is_adapter and Path(card.root).parent == self._directory:
                self._client.request("/v1/unload_lora_adapter", {"lora_name": card.name})
        shutil.rmtree(self._directory, ignore_errors=True)


class FullWeightPublisher(WeightPublisher):
    """The server holds one version. A rollout in progress continues with the new weights."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._has_replaced_weights = self._runtime.distributed.is_main and self._directory.exists()

    def _publish_initial_weights(self) -> ServedPolicy:
        # This fails now, and not after the first step, if the server lacks the routes for weight updates.
        with self._runtime.distributed.broadcast_errors():
            self._client.request("/reset_prefix_cache", {})
        return ServedPolicy(self._card.name, f"{self._job_id}-base")

    def _select_tensors(self) -> dict[str, Tensor]:
        return self._model.state_dict()

    def _get_model_name(self, version_name: str) -> str:
        return self._card.name

    def _load_version(self, path: Path, tensors: dict[str, Tensor]) -> None:
        model = self._model
        self._remove_versions()
        # `save_pretrained` restores the checkpoint's tensor names. It rejects some valid generation configs.
        generation_config, model.generation_config = model.generation_config, GenerationConfig()
        try:
            with suppress_library_logging():
                model.save_pretrained(path, state_dict=tensors)
        finally:
            model.generation_config = generation_config
        _make_readable(path)
        self._has_replaced_weights = True
        if self._max_staleness:
            self._client.request("/pause?mode=keep&clear_cache=false", {})
        self._reload_weights(str(path))
        if self._max_staleness:
            self._client.request("/resume", {})

    def _reset_server(self) -> None:
        if self._has_replaced_weights:
            self._reload_weights(self._card.root)
            self._client.request("/reset_prefix_cache", {})
            with suppress(ServerError):  # A killed process may have left it paused.
                self._client.request("/resume", {})
        self._has_replaced_weights = False
        shutil.rmtree(self._directory, ignore_errors=True)

    def _reload_weights(self, location: str) -> None:
        self._client.request(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": location}}
        )


class MergedWeightPublisher(FullWeightPublisher):
    """For an adapter that vLLM cannot load, such as one with trained embedding rows."""

    def __init__(self, *arguments: Any) -> None:
        from preferent.text.modeling.merged_tensors import (
            find_unmergeable_parameter,
        )  # peft is slow to import.

        super().__init__(*arguments)
        if name := find_unmergeable_parameter(self._model):
            raise ConfigError(
                f"vLLM cannot load this adapter, and its parameter {name} cannot be merged during training. "
                "Use --lora-rank 0 to train all parameters, or omit --rollout-server."
            )
        logger.info("vLLM cannot load this adapter by itself, so each update sends the merged weights.")

    def _load_version(self, path: Path, tensors: dict[str, Tensor]) -> None:
        from preferent.text.modeling.merged_tensors import merge_adapter_tensors

        super()._load_version(path, merge_adapter_tensors(self._model, tensors))


def select_publisher(model: Any, uses_adapter: bool) -> type[WeightPublisher]:
    if not uses_adapter:
        return FullWeightPublisher
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    is_plain = all(name.endswith(_LORA_SUFFIXES) and "lm_head" not in name for name in names)
    return AdapterPublisher if is_plain else MergedWeightPublisher


def load_adapter(client: VLLMClient, name: str, directory: Path) -> None:
    client.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(directory)})


def _make_readable(directory: Path) -> None:
    """safetensors creates files that only their owner can read, and the server may run as another user."""
    for path in directory.glob("*.safetensors"):
        path.chmod(directory.stat().st_mode & 0o666)
