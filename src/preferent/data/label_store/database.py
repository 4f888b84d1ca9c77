"""The label store's file format: its suffix, its version, `schema.sql`, and the migration from version 1."""

import json
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from preferent.common.sqlite import SQLiteFile, SQLiteFormat
from preferent.data.label_store.media_identity import EncodedItem, encode_item, hash_file, make_media_name
from preferent.errors import DataError

LABEL_STORE_SUFFIX = ".labels"
FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"PREF")
# `schema.sql` then creates the index and the trigger again.
_VERSION_1_CHANGES = """
ALTER TABLE items ADD COLUMN media TEXT;
ALTER TABLE items ADD COLUMN identity TEXT;
ALTER TABLE media ADD COLUMN digest TEXT NOT NULL DEFAULT '';
DROP INDEX open_questions;
DROP TRIGGER count_changed;
UPDATE task SET given = (SELECT total(min(votes, wanted)) FROM questions);
"""


def open_database(path: Path, create: bool) -> SQLiteFile:
    """Open the label store at `path`. Each transaction is flushed to disk before it returns.

    A version-1 store is migrated in place. With `create=False`, which is for reading, a temporary copy is.
    """
    if path.suffix != LABEL_STORE_SUFFIX:
        raise DataError(
            f"{path} is not a label store, whose name ends in {LABEL_STORE_SUFFIX}. Check the path."
        )
    if not create and not path.is_file():
        raise DataError(f"The label store {path} does not exist. `preferent annotate FILE` creates one.")
    file_format = SQLiteFormat(
        description="label store",
        schema=Path(__file__).with_name("schema.sql").read_text(encoding="utf-8"),
        version=FORMAT_VERSION,
        application_id=_APPLICATION_ID,
        error_type=DataError,
        error_hints={
            "SQLITE_CORRUPT": "It is corrupt. Restore a copy, or try .recover in the sqlite3 shell."
        },
    )
    database = SQLiteFile(path, file_format, create=create)
    database.fetch_all("PRAGMA synchronous = EXTRA")
    if _read_version(database) == 1:
        database = database if create else _open_temporary_copy(database, file_format)
        with database.begin_transaction() as connection:
            if _read_version(database) == 1:  # Another process may have migrated it meanwhile.
                _migrate_version_1(connection, file_format.schema, path.resolve().parent)
    return database


@contextmanager
def reuse_journal(database: SQLiteFile) -> Iterator[None]:
    """Keep the rollback journal's file during the block, which is as durable and makes commits quicker.

    Creating and deleting it in each transaction waits for the file system's own journal.
    """
    database.fetch_all("PRAGMA journal_mode = PERSIST")
    try:
        yield
    finally:
        database.fetch_all("PRAGMA journal_mode = DELETE")


def register_media(connection: sqlite3.Connection, salt: str, item: EncodedItem) -> None:
    """Allow the server to serve the item's files."""
    connection.executemany(
        "INSERT OR IGNORE INTO media VALUES (?, ?, ?)",
        [(make_media_name(salt, path, digest), path, digest) for path, digest in item.media_digests.items()],
    )


def update_item(connection: sqlite3.Connection, salt: str, item_id: int, item: EncodedItem) -> None:
    register_media(connection, salt, item)
    connection.execute(
        "UPDATE OR IGNORE items SET digest = ?, body = ?, media = ?, identity = ? WHERE id = ?",
        [item.digest, item.body, item.encoded_media, item.identity, item_id],
    )


def _read_version(database: SQLiteFile) -> int:
    return database.fetch_one("PRAGMA user_version")[0]


def _open_temporary_copy(database: SQLiteFile, file_format: SQLiteFormat) -> SQLiteFile:
    directory = TemporaryDirectory(prefix="preferent-labels-", ignore_cleanup_errors=True)
    copy_path = Path(directory.name, database.path.name)
    database.fetch_all("VACUUM INTO ?", str(copy_path))
    database.close()
    copy = SQLiteFile(copy_path, file_format, create=False)
    weakref.finalize(copy, directory.cleanup)
    return copy


def _migrate_version_1(connection: sqlite3.Connection, schema: str, directory: Path) -> None:
    """Version 1 recorded no digests, so each media file is taken to be the one that was labeled."""
    statement = ""
    for line in f"{_VERSION_1_CHANGES}{schema}PRAGMA user_version = 2;".splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):  # `executescript` would commit the transaction.
            connection.execute(statement)
            statement = ""
    (salt,) = connection.execute("SELECT salt FROM task").fetchone()
    connection.execute("DELETE FROM media")
    rows = connection.execute("""SELECT id, body FROM items WHERE instr(body, '"path"')""").fetchall()
    for item_id, body in rows:
        item = encode_item(json.loads(body), lambda path: hash_file(directory / path))
        update_item(connection, salt, item_id, item)
