"""Overlaps two stages of a run's start, such as tokenizing the data and loading the model."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from threading import Thread

DELAY_SECONDS = 1.0
# Every torch op releases the GIL. At the default of 5 ms, getting it back would take longer than the op.
_SWITCH_INTERVAL_SECONDS = 1e-4


def run_overlapped[Result](function: Callable[[], Result], run_meanwhile: Callable[[], None]) -> Result:
    """Return `function()`, which runs in a thread. If it is slow, call `run_meanwhile` in this thread.

    Most errors of `function` come within `DELAY_SECONDS`, and so before any long work.
    """
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # An executor's thread would delay the exit after Ctrl-C.
    Thread(target=copy_context().run, args=(run_function,), daemon=True).start()
    if wait([future], DELAY_SECONDS).not_done:
        previous_interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        try:
            run_meanwhile()
        finally:
            sys.setswitchinterval(previous_interval)
    return future.result()
