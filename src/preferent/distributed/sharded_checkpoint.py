"""Directories of `torch.distributed.checkpoint`: each rank writes its own shards, and reads what it needs."""

import errno
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from preferent.distributed.context import get_host_group
from preferent.errors import RunDirectoryError

_METADATA_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
        "TensorProperties", "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    **dict.fromkeys(("pathlib", "pathlib._local"), frozenset({"PosixPath"})),
}  # fmt: skip


def start_sharded_save(tensors: dict[str, Tensor], directory: Path) -> Callable[[], None]:
    """Copy this rank's shards to the host, and write them in a thread.

    The returned function waits until all ranks have written theirs.
    """
    # The thread's collectives need a group of their own.
    group = get_host_group(torch.distributed.group.WORLD, "checkpoint")
    future: Any = dcp.async_save(tensors, storage_writer=dcp.FileSystemWriter(directory), process_group=group)

    def wait_for_shards() -> None:
        try:
            future.result()
        except dcp.CheckpointException as error:
            raise OSError(errno.ENOSPC, f"Could not write ({_get_cause(error)})", str(directory)) from error

    return wait_for_shards


class ShardedCheckpoint(Mapping[str, Tensor]):
    """Indexing reads one whole tensor. Reading needs no process group."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with self._report_corruption():
            self._reader = _CachingReader(directory)
        self._entries: dict[str, Any] = self._reader.read_metadata().state_dict_metadata

    def __getitem__(self, key: str) -> Tensor:
        tensor = torch.empty(self._entries[key].size, dtype=self._entries[key].properties.dtype)
        self.load_into({key: tensor})
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        """Fill `tensors` in place. For a DTensor, only this rank's rows are read."""
        with self._report_corruption(), warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(tensors, storage_reader=self._reader, no_dist=True)

    @contextmanager
    def _report_corruption(self) -> Iterator[None]:
        try:
            yield
        except (dcp.CheckpointException, pickle.UnpicklingError, EOFError, OSError) as error:
            raise RunDirectoryError(
                f"{self._directory} is damaged ({_get_cause(error)}). Restore it from a copy, or delete it "
                "to compute it again."
            ) from error


class _CachingReader(dcp.FileSystemReader):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        with (directory / ".metadata").open("rb") as file:
            self._metadata = _MetadataUnpickler(file).load()

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._metadata


class _MetadataUnpickler(pickle.Unpickler):
    """The index is a pickle, and a run directory may come from someone else, so it may name only data."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which is not metadata")
        return super().find_class(module, name)


def _get_cause(error: BaseException) -> BaseException:
    """Return the first failing rank's own error."""
    return next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
