"""Why a run is unfinished: the record that an error or a signal leaves, and the state of its lock."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from preferent.common.atomic_io import read_json, write_json
from preferent.errors import Interrupted, UserError
from preferent.runs.stored_config import LOCK_FILE

STOP_FILE = "stop.json"

type RunState = Literal["running", "failed", "stopped"]


class RunStatus(NamedTuple):
    state: RunState
    reason: str


def record_stop(run_directory: Path, error: BaseException) -> None:
    if isinstance(error, Interrupted):
        status = RunStatus("stopped", f"It received {signal.Signals(error.signal).name}. {error}")
    elif isinstance(error, KeyboardInterrupt):
        status = RunStatus("stopped", "It received SIGINT.")
    else:
        error_type = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        message = str(error).encode(errors="backslashreplace").decode()
        status = RunStatus("failed", f"{error_type}{message}")
    with suppress(OSError):  # A full disk must not replace `error`.
        write_json(run_directory / STOP_FILE, status._asdict())


def read_run_status(run_directory: Path) -> RunStatus:
    """Return the status of a run that has no summary."""
    if _is_locked(run_directory):
        return RunStatus("running", "")
    with suppress(OSError, ValueError, TypeError):
        return RunStatus(**read_json(run_directory / STOP_FILE))
    return RunStatus(
        "stopped",
        "It recorded no cause: its process was killed (by SIGKILL, or for lack of memory), or an earlier "
        "release ran it. Run the same command to resume.",
    )


def _is_locked(run_directory: Path) -> bool:
    from filelock import FileLock, Timeout

    if not (run_directory / LOCK_FILE).exists():
        return False
    try:
        with FileLock(run_directory / LOCK_FILE, blocking=False):
            return False
    except OSError as error:  # A read-only directory cannot be locked.
        return isinstance(error, Timeout)
