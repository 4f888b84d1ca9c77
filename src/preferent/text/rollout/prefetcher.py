"""Generates rollouts on a server in background threads, while the trainer takes optimizer steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from preferent.common.signals import interruptible
from preferent.distributed.context import DistributedContext
from preferent.text.generation.backend import GenerationBackend
from preferent.text.generation.vllm_backend import VLLMBackend
from preferent.text.generation.vllm_client import wait_for_result


class RolloutPrefetcher[Result]:
    """Starts each rollout `max_staleness` rollouts before it is needed, with the weights of that time.

    `prepare_task(rollout_index)` runs on the caller's thread. The function that it returns runs on another,
    and so must contain no collective.
    """

    def __init__(
        self,
        backend: VLLMBackend,
        prepare_task: Callable[[int], Callable[[GenerationBackend], Result]],
        max_staleness: int,
        rollout_count: int,
        distributed: DistributedContext,
    ) -> None:
        self._backend, self._prepare_task, self._distributed = backend, prepare_task, distributed
        self._max_staleness, self._rollout_count = max_staleness, rollout_count
        self._executor = ThreadPoolExecutor(max_staleness + 1, "rollout")
        self._futures: dict[int, Future[Result]] = {}

    def get_rollout(self, rollout_index: int) -> Result:
        """Start the rollouts that are now due, and wait for this one. Every rank must call it."""
        for index in range(rollout_index, min(rollout_index + self._max_staleness, self._rollout_count) + 1):
            if index not in self._futures:
                self._futures[index] = self._executor.submit(
                    self._prepare_task(index), self._backend.pin_policy()
                )
        with self._distributed.broadcast_errors(), interruptible("a rollout on --rollout-server"):
            return wait_for_result(self._futures.pop(rollout_index))

    def close(self) -> None:
        self._backend.close()
        self._executor.shutdown()
