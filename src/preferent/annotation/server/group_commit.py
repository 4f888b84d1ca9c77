"""Commits the votes that arrive together in one transaction, so that they share one flush to disk."""

import asyncio
import sqlite3
from collections.abc import Callable

from preferent.common.sqlite import SQLiteFile

type Write = Callable[[sqlite3.Connection], bool]


class GroupCommitter:
    """No write waits for a timer: a batch is whatever arrived during the previous commit."""

    def __init__(self, database: SQLiteFile) -> None:
        self._database = database
        self._batch: list[tuple[Write, asyncio.Future[bool]]] = []

    async def commit(self, write: Write) -> bool:
        """Return the result of `write` once it is on disk. If one write of a batch fails, all do."""
        loop = asyncio.get_running_loop()
        if not self._batch:
            loop.call_soon(self._commit_batch)
        self._batch.append((write, future := loop.create_future()))
        return await asyncio.shield(future)

    def _commit_batch(self) -> None:
        batch, self._batch = self._batch, []
        try:
            with self._database.begin_transaction() as connection:
                results = [write(connection) for write, _ in batch]
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
