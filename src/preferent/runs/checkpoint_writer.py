"""Writes a checkpoint in a thread, while the next step, or the export, runs."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from preferent.common.atomic_io import write_atomically, write_json
from preferent.distributed.runtime import Runtime
from preferent.runs import checkpoint


class CheckpointWriter:
    """Every rank calls every method. An error in the thread is raised by the next method that waits."""

    def __init__(self, run_directory: Path, runtime: Runtime) -> None:
        self._run_directory, self._distributed = run_directory, runtime.distributed
        self._is_sharded = runtime.fsdp_model is not None
        # A CPU writes the optimizer's own buffers, which stay unchanged until the next update.
        self._reads_live_state = runtime.device_config.is_cpu and not self._is_sharded
        self._executor = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Finish a write in progress, with no collective, since another rank may have failed."""
        self._executor.shutdown()

    def start(self, tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> None:
        self.wait()
        if self._is_sharded:
            self._start_sharded(tensors, metadata)
        elif self._distributed.is_main:
            host_tensors = {key: tensor.cpu() for key, tensor in tensors.items()}
            self._pending = self._executor.submit(self._write_file, host_tensors, metadata)
        else:
            self._pending = self._executor.submit(lambda: None)

    def prepare_update(self) -> None:
        """Call before the tensors that were passed to `start` change."""
        if self._reads_live_state:
            self.wait()

    def wait(self) -> None:
        """Return once the checkpoint is on disk."""
        if pending := self._pending:
            self._pending = None
            pending.result()
            # The next step's gradient collectives have a timeout, and this barrier has none.
            self._distributed.barrier()

    def _write_file(self, tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> None:
        path = self._run_directory / checkpoint.CHECKPOINT_FILE
        checkpoint.save_tensors(path, tensors, metadata)
        checkpoint.remove_other_checkpoints(path)

    def _start_sharded(self, tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> None:
        from preferent.distributed.sharded_checkpoint import start_sharded_save  # It is slow to import.

        # A directory cannot be replaced atomically, so each step has its own.
        path = staging_directory = checkpoint.get_sharded_path(self._run_directory, metadata["steps"])
        with ExitStack() as stack:
            if self._distributed.is_main:
                staging_directory = stack.enter_context(write_atomically(path))
                write_json(staging_directory / checkpoint.SHARDED_METADATA_FILE, metadata)
            wait_for_shards = start_sharded_save(
                tensors, self._distributed.broadcast_object(staging_directory)
            )
            atomic_write = stack.pop_all()

        def commit_directory() -> None:
            with atomic_write:
                wait_for_shards()
            if self._distributed.is_main:
                checkpoint.remove_other_checkpoints(path)

        self._pending = self._executor.submit(commit_directory)
