"""What the page says about a run that waits for its labels."""

import threading
import time
from typing import Any

# An open page polls every second, so one that is silent for this long has been closed.
_PAGE_TIMEOUT_SECONDS = 2.5
_POLL_INTERVAL_SECONDS = 0.05


class RunState:
    """`expected_count` is the number of questions that the run will have asked at its end. Thread-safe."""

    def __init__(self, expected_count: int) -> None:
        self.expected_count, self._end_message = expected_count, ""
        self._last_request_times: dict[str, float] = {}  # By annotator, until they get `_end_message`.
        self._lock = threading.Lock()

    def serialize_for(self, annotator: str) -> dict[str, Any]:
        with self._lock:
            if self._end_message:
                self._last_request_times.pop(annotator, None)
            else:
                self._last_request_times[annotator] = time.monotonic()
            return {"expected_count": self.expected_count, "end_message": self._end_message}

    def announce_end(self, message: str) -> None:
        """Block until each open page has received `message`, since the server stops next."""
        with self._lock:
            self._end_message = message
        while self._has_open_page():
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _has_open_page(self) -> bool:
        with self._lock:
            request_times = self._last_request_times.values()
            return any(
                time.monotonic() - request_time < _PAGE_TIMEOUT_SECONDS for request_time in request_times
            )
