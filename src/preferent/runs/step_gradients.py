"""The forward and backward passes of one step, repeated with smaller micro-batches if memory runs out."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from math import isfinite
from typing import Protocol

import torch
from torch import Tensor

from preferent.common.out_of_memory import is_out_of_memory
from preferent.distributed.runtime import Runtime
from preferent.errors import TrainingError
from preferent.optim.adamw import Optimizer
from preferent.runs.throughput import Workload

# One micro-batch's terms of the step's "loss" and of any other metric. The step's value is their sum over all
# micro-batches and ranks, so it does not depend on how the batch is divided.
MicroBatchMetrics = Mapping[str, Tensor | float]


class StepMemoryError(MemoryError):
    """All ranks have abandoned a step that cannot be made smaller. The state is that of the step before."""


class Method(Protocol):
    """What training needs from a `Job`, which documents the functions.

    `memory` is the method's state between steps, and is checkpointed with the optimizer's. Checkpoints are
    written only at multiples of `checkpoint_alignment`, where no rollout is in progress.
    """

    memory: dict[str, Tensor]
    checkpoint_alignment: int

    def compute_step_losses(self, step: int) -> Iterator[MicroBatchMetrics]: ...

    def count_micro_batches(self) -> int | None: ...

    def reduce_memory_use(self) -> bool: ...

    def get_workload(self, step: int) -> Workload | None: ...


@dataclass
class StepGradients:
    method: Method
    optimizer: Optimizer
    runtime: Runtime
    _max_backward_count: int = 0

    def compute(self, step: int) -> dict[str, float]:
        """Leave the step's gradients in the optimizer. Return the metrics of all ranks, and "grad_norm"."""
        if (fsdp_model := self.runtime.fsdp_model) and not fsdp_model.supports_reset:
            return self._run_passes(step)
        memory = self.method.memory
        while True:
            initial_memory = {key: value.clone() for key, value in memory.items()}
            try:
                with self.runtime.distributed.share_out_of_memory(self.optimizer.start_reduction):
                    return self._run_passes(step)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                message = str(error)  # The error's traceback holds the activations, so it is dropped.
            gc.collect()
            self.optimizer.discard_gradients()
            self.runtime.device_config.release_memory()
            memory.clear()
            memory.update(initial_memory)
            if not self.method.reduce_memory_use():
                raise StepMemoryError(message)

    def _run_passes(self, step: int) -> dict[str, float]:
        terms, backward_count = [], 0
        micro_batches = self.method.compute_step_losses(step)
        try:
            for metrics in micro_batches:
                if isinstance(loss := metrics.get("loss"), Tensor) and loss.requires_grad:
                    backward_count += 1
                    expected_count = self.method.count_micro_batches()
                    if expected_count is None:
                        expected_count = self._max_backward_count
                    self.optimizer.backward(loss, is_last=backward_count == expected_count)
                terms += [(name, _detach(value)) for name, value in metrics.items()]
        finally:
            getattr(micro_batches, "close", lambda: None)()  # Runs its `finally` blocks before a retry.
        self._max_backward_count = max(self._max_backward_count, backward_count)
        self.runtime.join_pending_passes()
        self.optimizer.reduce_gradients()
        totals = _sum_terms(self.runtime.distributed.all_gather_objects(_read_terms(terms)))
        totals["grad_norm"] = self.optimizer.compute_grad_norm()
        if not isfinite(totals["grad_norm"] + totals["loss"]):
            raise TrainingError(f"The loss is not finite at step {step}. Try a lower --lr, in a new --out.")
        return totals


def _detach(value: Tensor | float) -> Tensor | float:
    return value.detach() if isinstance(value, Tensor) else value


def _read_terms(terms: list[tuple[str, Tensor | float]]) -> list[tuple[str, float]]:
    """Convert the values to floats, with one copy from the device for all of them."""
    is_on_device = [isinstance(value, Tensor) and not value.is_cpu for _, value in terms]
    tensors = [value.float().reshape(()) for _, value in compress(terms, is_on_device)]  # type: ignore[union-attr]
    device_values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [
        (name, next(device_values) if on_device else float(value))
        for (name, value), on_device in zip(terms, is_on_device, strict=True)
    ]


def _sum_terms(terms: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float, loss=0.0)
    for name, value in terms:
        totals[name] += value
    return dict(totals)
