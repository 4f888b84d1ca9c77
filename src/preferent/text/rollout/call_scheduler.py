"""Runs users' tools and environments concurrently, each call with a timeout.

A task is a generator that yields functions and receives their `CallResult`s. The generators run on the
caller's thread. The functions of one key run on one daemon thread, so an environment may own a connection.
"""

import ctypes
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from preferent.common.event_loop import submit_awaitable
from preferent.common.signals import interruptible

MAX_CONCURRENT_CALLS = 128
# On Windows, signal handlers do not run during a wait.
_MAX_WAIT_SECONDS = 1.0


class CallResult(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False


type Task[Result] = Generator[Callable[[], Any], CallResult, Result]


class _Worker:
    """Puts itself in `finished_workers` after each call, with the outcome in `result`."""

    def __init__(self, key: int, finished_workers: SimpleQueue[_Worker]) -> None:
        self.key, self.deadline, self.result = key, 0.0, CallResult()
        self._finished_workers = finished_workers
        self._functions: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._future: Future | None = None
        self._thread = threading.Thread(target=self._run_calls, name=f"episode-{key}", daemon=True)
        self._thread.start()

    def start_call(self, function: Callable[[], Any], timeout: float) -> None:
        self.deadline = time.monotonic() + timeout
        self._functions.put(function)

    def abort_call(self) -> None:
        """Cancel a coroutine, or raise SystemExit in a function at its next Python instruction."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )
        if self._future:
            self._future.cancel()
        self.close()

    def close(self) -> None:
        self._functions.put(None)

    def _run_calls(self) -> None:
        while (function := self._functions.get()) is not None:
            try:
                value = function()
                if inspect.isawaitable(value):
                    self._future = submit_awaitable(value)
                    value = self._future.result()
                result = CallResult(value)
            except BaseException as error:
                result = CallResult(error=error)
            # Whether a call timed out must not depend on when the scheduler looks.
            self.result = result if time.monotonic() <= self.deadline else CallResult(timed_out=True)
            self._finished_workers.put(self)


class CallScheduler:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._tasks: dict[int, Task[Any]] = {}
        self._results: dict[int, Any] = {}
        self._queued_calls: deque[tuple[int, Callable[[], Any]]] = deque()
        self._idle_workers: dict[int, _Worker] = {}
        self._busy_workers: dict[int, _Worker] = {}  # In the order of their deadlines
        self._finished_workers: SimpleQueue[_Worker] = SimpleQueue()

    @property
    def has_pending(self) -> bool:
        """Whether there is a task whose result has not been collected."""
        return bool(self._tasks or self._results)

    def start_task(self, key: int, task: Task[Any]) -> None:
        self._tasks[key] = task
        self._resume_task(key, None)

    def collect_results(self, max_wait_seconds: float, require_result: bool = False) -> list[tuple[int, Any]]:
        """Wait up to `max_wait_seconds` for all tasks, and return the finished ones' results, sorted by key.

        With `require_result`, wait longer if none has finished.
        """
        deadline = time.monotonic() + max_wait_seconds
        self._process_calls(0)
        with interruptible("a tool or an environment"):
            while self._tasks:
                if (remaining_seconds := deadline - time.monotonic()) > 0:
                    self._process_calls(remaining_seconds)
                elif require_result and not self._results:
                    self._process_calls(_MAX_WAIT_SECONDS)
                else:
                    break
        results, self._results = self._results, {}
        return sorted(results.items())

    def close(self) -> None:
        for worker in self._busy_workers.values():
            worker.abort_call()
        for worker in self._idle_workers.values():
            worker.close()

    def _process_calls(self, max_wait_seconds: float) -> None:
        """Wait for a call to finish or time out, and resume the task of every call that has."""
        if not self._busy_workers:
            return
        seconds_to_deadline = next(iter(self._busy_workers.values())).deadline - time.monotonic()
        wait_seconds = max(min(max_wait_seconds, seconds_to_deadline, _MAX_WAIT_SECONDS), 0)
        while True:
            now = time.monotonic()
            try:
                worker = self._finished_workers.get(timeout=wait_seconds)
            except Empty:
                break
            if self._busy_workers.get(worker.key) is worker:  # An aborted call may still finish.
                self._idle_workers[worker.key] = self._busy_workers.pop(worker.key)
                self._resume_task(worker.key, worker.result)
            wait_seconds = 0
        while self._busy_workers and (worker := next(iter(self._busy_workers.values()))).deadline < now:
            self._busy_workers.pop(worker.key).abort_call()
            self._resume_task(worker.key, CallResult(timed_out=True))

    def _resume_task(self, key: int, result: Any) -> None:
        try:
            self._queued_calls.append((key, self._tasks[key].send(result)))
        except StopIteration as stop:
            self._results[key] = stop.value
            del self._tasks[key]
        while self._queued_calls and len(self._busy_workers) < MAX_CONCURRENT_CALLS:
            key, function = self._queued_calls.popleft()
            worker = self._idle_workers.pop(key, None) or _Worker(key, self._finished_workers)
            self._busy_workers[key] = worker
            worker.start_call(function, self._timeout)
