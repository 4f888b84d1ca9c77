"""The training loop of every torch method. A method supplies only the losses of each step."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from preferent.common.signals import CallInterrupted, defer_signals
from preferent.distributed.runtime import Runtime
from preferent.errors import Interrupted, UserError
from preferent.optim.adamw import Optimizer
from preferent.optim.lr_schedule import compute_learning_rate
from preferent.runs.checkpoint import CheckpointPolicy, open_checkpoint, read_checkpoint_metadata
from preferent.runs.checkpoint_writer import CheckpointWriter
from preferent.runs.metrics_logger import open_metrics_logger
from preferent.runs.run_directory import RunDirectory
from preferent.runs.step_gradients import Method, StepGradients, StepMemoryError
from preferent.runs.step_gradients import MicroBatchMetrics as MicroBatchMetrics
from preferent.runs.throughput import ThroughputMeter

logger = logging.getLogger(__name__)

_MEMORY_PREFIX = "memory/"
_RESUME_HINT = "Run the same command to resume."


class TrainingLoop:
    def __init__(self, run: RunDirectory, runtime: Runtime, method: Method, optimizer: Optimizer) -> None:
        self.run, self.runtime, self.method, self.optimizer = run, runtime, method, optimizer
        self._gradients = StepGradients(method, optimizer, runtime)
        self._writer = CheckpointWriter(run.path, runtime)

    @contextmanager
    def train(self, setup_seconds: float) -> Iterator[None]:
        """Train from the last checkpoint to the last step. `setup_seconds` counts as training time.

        The block then runs while the last checkpoint is written, and ends once that is on disk.
        """
        self._resume()
        metadata = read_checkpoint_metadata(self.run.path)
        policy = CheckpointPolicy(self.run.config.save_every, metadata, setup_seconds)
        with defer_signals() as signals, self._writer:
            self._run_steps(policy, signals)
            if self.runtime.fsdp_model:  # A sharded model is exported from its checkpoint.
                self._writer.wait()
            self._stop_on_signal(signals, policy)
            yield
            self._writer.wait()
            self._stop_on_signal(signals, policy)

    def state_dict(self) -> dict[str, Tensor]:
        memory = {_MEMORY_PREFIX + key: value.clone() for key, value in self.method.memory.items()}
        return self.optimizer.state_dict() | memory

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.optimizer.load_state_dict(state)
        for key in state:
            if key.startswith(_MEMORY_PREFIX):
                self.method.memory[key.removeprefix(_MEMORY_PREFIX)] = state[key].clone()

    def _run_steps(self, policy: CheckpointPolicy, signals: list[int]) -> None:
        run, meter = self.run, ThroughputMeter(self.runtime)
        with open_metrics_logger(run, policy.saved_step) as metrics_logger:
            for step in range(policy.saved_step + 1, run.total_steps + 1):
                metrics = self._compute_gradients(step, policy)
                metrics["lr"] = self._update_weights(step, metrics["grad_norm"])
                status = _format_status(metrics)
                metrics |= meter.measure_step(self.method.get_workload(step))

                earlier_signals = list(signals)
                is_requested = self.runtime.distributed.all_reduce_max(policy.is_due(step) or bool(signals))
                is_aligned = step % self.method.checkpoint_alignment == 0
                is_saving = step == run.total_steps or (is_requested and is_aligned)
                entry = {"step": step, **metrics, "seconds": policy.train_seconds}
                metrics_logger.log_step(entry, status, durable=bool(is_saving))
                if is_saving:
                    self._start_checkpoint(step, policy)
                    self._stop_on_signal(earlier_signals, policy)

    def _compute_gradients(self, step: int, policy: CheckpointPolicy) -> dict[str, float]:
        """If the step fails on all ranks, save the one before it."""
        try:
            return self._gradients.compute(step)
        except (UserError, CallInterrupted, StepMemoryError) as error:
            if step - 1 > policy.saved_step and (step - 1) % self.method.checkpoint_alignment == 0:
                self._start_checkpoint(step - 1, policy)
            self._writer.wait()
            if not isinstance(error, CallInterrupted):
                raise
            state = f"Saved at step {policy.saved_step}." if policy.saved_step else "No step was complete."
            raise Interrupted(error.signal, f"{error} {state} {_RESUME_HINT}") from None

    def _update_weights(self, step: int, grad_norm: float) -> float:
        """Return the learning rate."""
        config = self.run.config
        lr = compute_learning_rate(config.lr, config.schedule, config.warmup, step, self.run.total_steps)
        grad_clip_divisor = max(1.0, grad_norm / config.max_grad_norm) if config.max_grad_norm else 1.0
        self._writer.prepare_update()
        self.optimizer.step(step, lr, config.weight_decay, grad_clip_divisor)
        return lr

    def _stop_on_signal(self, signals: list[int], policy: CheckpointPolicy) -> None:
        """If any rank has a signal, raise on all, once the checkpoint in progress is on disk."""
        if all_signals := self.runtime.distributed.all_gather_objects(list(signals)):
            self._writer.wait()
            raise Interrupted(all_signals[0], f"Saved at step {policy.saved_step}. {_RESUME_HINT}")

    def _resume(self) -> None:
        step = self.run.read_checkpoint_step()
        self.run.truncate_metrics(step)
        if step:
            logger.info(f"Resuming after step {step}.")
            self.load_state_dict(open_checkpoint(self.run.path))
        self.runtime.distributed.barrier()

    def _start_checkpoint(self, step: int, policy: CheckpointPolicy) -> None:
        with policy.record_save(step, self.runtime.distributed.world_size) as metadata:
            self._writer.start(self.state_dict(), metadata)


def _format_status(metrics: Mapping[str, float]) -> str:
    """The loss and the method's first two metrics."""
    names = [name for name in metrics if name not in ("grad_norm", "lr")]
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names[:3])
