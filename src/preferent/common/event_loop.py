"""The background event loop that runs users' asynchronous rewards and tools."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import cache
from typing import Any

_lock = threading.Lock()


def submit_awaitable(awaitable: Awaitable[Any]) -> Future:
    """All calls share one loop, since clients and semaphores bind to the loop that first uses them."""
    with _lock:
        loop = _start_event_loop()
    return asyncio.run_coroutine_threadsafe(_await_result(awaitable), loop)


def discard_event_loop() -> None:
    """Later calls get a new loop. Use it when a coroutine may be blocking the current one."""
    _start_event_loop.cache_clear()


@cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-event-loop", daemon=True).start()
    return loop


async def _await_result(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, asyncio.CancelledError) as error:  # SystemExit would stop the event loop.
        raise RuntimeError(repr(error)) from error
