"""Collects human labels for another command: serves a label store, and waits for its votes."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from preferent.annotation.run_state import RunState
from preferent.commands import format_missing_extra
from preferent.common.formatting import format_count
from preferent.common.progress import track_progress
from preferent.data.label_store.records import Label, Question
from preferent.data.label_store.store import LabelStore, Progress
from preferent.errors import DependencyError

logger = logging.getLogger(__name__)

STORE_FILENAME = "people.labels"
POLL_INTERVAL_SECONDS = 0.25


def require_server() -> None:
    """Raise `DependencyError` if the annotate extra is missing. Call this before any expensive work."""
    _import_server()


@contextmanager
def serve_questions(
    store: LabelStore,
    port: int | None,
    *,
    action: str,
    note: str = "",
    host: str = "127.0.0.1",
    expected_count: int = 0,
    end_message: str = "The run has its labels",
) -> Iterator[str]:
    """Serve `store` during the block, log "`action` at URL" and `note`, and yield the URL.

    Port 0 is any free port, and None is the default port if it is free. Questions may be added meanwhile, up
    to `expected_count` in all. Open pages show `end_message` when the block ends without an exception.
    """
    run_state, final_message = RunState(expected_count), "The run has stopped"
    with _import_server()(store, host, port, run_state) as url:
        logger.info(f"{action} at {url}\n{note or 'Each label is saved at once, so Ctrl-C loses nothing.'}")
        try:
            yield url
            final_message = end_message
        finally:
            run_state.announce_end(final_message)


def log_waiting(progress: Progress, expected_count: int, url: str) -> None:
    logger.info(
        f"Waiting for labels at {url} ({progress.done_count:,} of {expected_count:,} done, "
        f"{progress.pending_count:,} ready to label)."
    )


def wait_for_labels(store: LabelStore, url: str) -> None:
    """Block until every question has its votes or skips."""
    progress = store.get_progress()
    log_waiting(progress, progress.question_count, url)
    answered_count = progress.question_count - progress.pending_count
    with track_progress("Labeling", progress.question_count, answered_count) as advance:
        while progress.pending_count:
            time.sleep(POLL_INTERVAL_SECONDS)
            previous_pending_count, progress = progress.pending_count, store.get_progress()
            if progress.pending_count != previous_pending_count:
                advance(amount=previous_pending_count - progress.pending_count)


def collect_labels(
    directory: Path, questions: Iterable[Question], headings: Mapping[str, str], port: int | None
) -> list[Label]:
    """Add `questions` to the store in `directory`, serve any that are pending, and return all labels.

    `headings` maps each attribute to the question that the page shows for it.
    """
    with LabelStore(directory / STORE_FILENAME) as store:
        store.configure(headings=headings)
        store.add_questions(questions)
        if pending_count := store.get_progress().pending_count:
            with serve_questions(
                store, port, action=f"Label {format_count(pending_count, 'question')}"
            ) as url:
                wait_for_labels(store, url)
        return [label for attribute in headings for label in store.iterate_labels(attribute=attribute)]


def _import_server() -> Callable[..., AbstractContextManager[str]]:
    try:
        from preferent.annotation.server.runner import serve_store
    except ModuleNotFoundError as error:
        raise DependencyError(format_missing_extra(error, "annotate")) from error
    return serve_store
