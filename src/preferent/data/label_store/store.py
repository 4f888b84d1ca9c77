"""The label store: questions and their votes, in one SQLite file that several processes may share."""

import json
import logging
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from preferent.common.disk_list import encode_json
from preferent.common.formatting import format_count
from preferent.data import media
from preferent.data.errors import quote_value
from preferent.data.label_store.database import open_database, register_media, update_item
from preferent.data.label_store.media_identity import (
    UNKNOWN_DIGEST,
    EncodedItem,
    encode_item,
    has_replaced_file,
    hash_file,
)
from preferent.data.label_store.records import Label, Question, Vote
from preferent.data.layouts.conversations import as_messages
from preferent.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

MAX_RANKED_COMPLETIONS = 9  # The page has a digit key for each completion.
MAX_OVERLAP = 1000
_READ_BATCH_SIZE = 500
_TRUNCATED_KEY = "cut"
_KEY_HAS_PREFIX = "key >= ?1 AND key < ?1 || char(0x10FFFF)"
_QUESTION_COLUMNS = "key, attribute, priority, body, media, notes"
_QUESTION_TABLES = "questions JOIN items ON items.id = item"


class Progress(NamedTuple):
    """A question is done once its votes reach the overlap, and labeled once it has a vote.

    It is pending while its votes and skips together are below the overlap, which is what a run waits for.
    A retired question counts only in `labeled_count` and `retired_count`.
    """

    question_count: int
    done_count: int
    labeled_count: int
    pending_count: int
    skip_count: int
    retired_count: int


class AnnotationSettings(NamedTuple):
    """`required_votes` is summed over the questions, and `vote_count` is the progress toward it.

    `plan` is the JSON object in which `annotate` records how it built the questions.
    """

    guidelines: str
    overlap: float
    vote_count: int
    required_votes: int
    plan: dict[str, Any]


class Attribute(NamedTuple):
    is_pointwise: bool
    heading: str


class LabelStore:
    """Thread-safe. Media paths are stored relative to `directory`, which contains the store."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self.path = Path(path).expanduser()
        self.database = open_database(self.path, create)
        self.directory = self.path.resolve().parent
        (self.salt,) = self.database.fetch_one("SELECT salt FROM task")
        self._reported_replaced_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def configure(
        self,
        *,
        guidelines: str | None = None,
        overlap: float | None = None,
        headings: Mapping[str, str] | None = None,
        plan: Mapping[str, Any] | None = None,
    ) -> None:
        """Update the settings that are not None.

        `overlap` is the mean number of annotators per question: 1.2 gives 20% of them a second annotator.
        `headings` maps an attribute to the question that the page shows for it.
        """
        if overlap is not None and not 1 <= overlap <= MAX_OVERLAP:
            raise ConfigError(f"--overlap is {overlap}, and must be from 1 to {MAX_OVERLAP}.")
        with self.database.begin_transaction() as connection:
            if guidelines is not None:
                connection.execute("UPDATE task SET guidelines = ?", [guidelines])
            if plan is not None:
                connection.execute("UPDATE task SET plan = ?", [encode_json(plan)])
            if overlap is not None:
                connection.execute("UPDATE task SET overlap = ?", [overlap])
                connection.execute(
                    "UPDATE questions SET wanted = CAST(?1 + draw AS INT) "
                    "WHERE wanted AND wanted != CAST(?1 + draw AS INT)",
                    [overlap],
                )
            connection.executemany(
                "INSERT INTO attributes (name, wording) VALUES (?1, ?2) "
                "ON CONFLICT (name) DO UPDATE SET wording = ?2",
                (headings or {}).items(),
            )

    def add_questions(self, questions: Iterable[Question], *, retire_others: bool = False) -> int:
        """Add `questions` in one transaction, and return how many are new. Media files are not copied.

        With `retire_others`, every other question leaves the queue until it is added again, and keeps its
        votes. Questions with media are then also matched by content, whatever their paths and keys.
        """
        questions = list(questions)  # A slow generator must not run under the write lock.
        attributes = dict.fromkeys((question.attribute, question.is_pointwise) for question in questions)
        with self.database.begin_transaction() as connection:
            for attribute, is_pointwise in attributes:
                self._register_attribute(connection, attribute, is_pointwise)
            (overlap,) = connection.execute("SELECT overlap FROM task").fetchone()
            stored_ids = (
                {row[0] for row in connection.execute("SELECT id FROM questions")} if retire_others else set()
            )
            new_count = 0
            for question in questions:
                self._validate_question(question)
                item = self._encode_item(question)
                if question_id := self._match_question(connection, question, item, by_content=retire_others):
                    _update_question(connection, question_id, question, overlap)
                    stored_ids.discard(question_id)
                else:
                    self._insert_question(connection, question, item, overlap)
                    new_count += 1
            connection.executemany("UPDATE questions SET wanted = 0 WHERE id = ? AND wanted", zip(stored_ids))
        return new_count

    def get_progress(self, key_prefix: str = "") -> Progress:
        """Count among the questions whose keys start with `key_prefix`."""
        counts = self.database.fetch_one(
            "SELECT total(wanted > 0), total(wanted AND votes >= wanted), total(votes > 0), "
            "total(replies < wanted), total((wanted > 0) * (replies - votes)), total(wanted = 0) "
            f"FROM questions WHERE {_KEY_HAS_PREFIX}",
            key_prefix,
        )
        return Progress(*map(int, counts))

    def get_settings(self) -> AnnotationSettings:
        guidelines, overlap, vote_count, required_votes, plan = self.database.fetch_one(
            "SELECT guidelines, overlap, given, wanted, plan FROM task"
        )
        return AnnotationSettings(guidelines, overlap, vote_count, required_votes, json.loads(plan))

    def count_skips(self) -> dict[str, int]:
        """Return the number of skips by annotator name."""
        rows = self.database.fetch_all(
            "SELECT name, count(*) FROM replies JOIN labellers ON labellers.id = labeller "
            "JOIN questions ON questions.id = question "
            "WHERE wanted AND scores IS NULL AND NOT undone GROUP BY name"
        )
        return dict(rows)

    def get_attributes(self) -> dict[str, Attribute]:
        """Return the attributes that have a question or a vote. The empty name stands for overall quality."""
        rows = self.database.fetch_all(
            "SELECT name, lone, wording FROM attributes "
            "WHERE name IN (SELECT attribute FROM questions WHERE wanted OR votes)"
        )
        return {name: Attribute(bool(is_pointwise), heading) for name, is_pointwise, heading in rows}

    def get_heading(self, attribute: str) -> str:
        return self.database.fetch_one("SELECT wording FROM attributes WHERE name = ?", attribute)[0]

    def iterate_questions(self) -> Iterator[Question]:
        """Yield every question that is not retired, in insertion order."""
        for (question_id,) in self.database.fetch_all("SELECT id FROM questions WHERE wanted ORDER BY id"):
            yield self.get_question(question_id)

    def get_question(self, question_id: int) -> Question:
        row = self.database.fetch_one(
            f"SELECT {_QUESTION_COLUMNS} FROM {_QUESTION_TABLES} WHERE questions.id = ?", question_id
        )
        if row is None:
            raise DataError(f"{self.path} has no question with id {question_id}. Reload the page.")
        return _decode_question(*row)

    def iterate_labels(self, key_prefix: str = "", attribute: str | None = None) -> Iterator[Label]:
        """Yield each question that has a vote, with its votes, in insertion order.

        A question is omitted if one of its media files was replaced, since its votes are about other content.
        """
        replaced_count = 0
        for label in self._iterate_all_labels(key_prefix, attribute):
            if has_replaced_file(self.directory, label.question.media_digests):
                replaced_count += 1
            else:
                yield label
        if replaced_count > self._reported_replaced_count:
            self._reported_replaced_count = replaced_count
            logger.warning(
                f"{self.path}: omitting {format_count(replaced_count, 'label')} whose media files were "
                "replaced. The votes are kept, and count again if the files are restored."
            )

    def find_media_file(self, name: str) -> Path | None:
        """Return the file with the opaque `name`, unless it is unknown, missing, replaced or a symlink."""
        row = self.database.fetch_one("SELECT path, digest FROM media WHERE name = ?", name)
        if row is None:
            return None
        path = Path(os.path.normpath(self.directory / row[0]))
        is_valid = (
            path.is_file() and path == path.resolve() and not has_replaced_file(self.directory, dict([row]))
        )
        return path if is_valid else None

    def _iterate_all_labels(self, key_prefix: str, attribute: str | None) -> Iterator[Label]:
        id_rows = self.database.fetch_all(
            f"SELECT id FROM questions WHERE {_KEY_HAS_PREFIX} AND votes "
            "AND attribute = coalesce(?2, attribute) ORDER BY id",
            key_prefix,
            attribute,
        )
        # A read blocks writers, so each one is kept short.
        for question_ids in batched(map(itemgetter(0), id_rows), _READ_BATCH_SIZE, strict=False):
            placeholders = ",".join("?" * len(question_ids))
            rows = self.database.fetch_all(
                f"SELECT question, name, scores, shown, {_QUESTION_COLUMNS} FROM {_QUESTION_TABLES} "
                "JOIN replies ON question = questions.id JOIN labellers ON labellers.id = labeller "
                f"WHERE question IN ({placeholders}) AND NOT undone AND scores IS NOT NULL "
                "ORDER BY question, labeller",
                *question_ids,
            )
            for _, group in groupby(rows, itemgetter(0)):
                vote_rows = list(group)
                votes = [
                    Vote(annotator, json.loads(scores), json.loads(display_order))
                    for _, annotator, scores, display_order, *_ in vote_rows
                ]
                yield Label(_decode_question(*vote_rows[0][4:]), votes)

    def _register_attribute(self, connection: sqlite3.Connection, attribute: str, is_pointwise: bool) -> None:
        connection.execute(
            "INSERT INTO attributes (name, lone) VALUES (?1, ?2) "
            "ON CONFLICT (name) DO UPDATE SET lone = coalesce(lone, ?2)",
            [attribute, is_pointwise],
        )
        stored_row = connection.execute("SELECT lone FROM attributes WHERE name = ?", [attribute]).fetchone()
        if stored_row[0] != is_pointwise:
            raise DataError(
                f"{self.path} would mix comparisons with good/bad questions, which no command trains on "
                "together. Use a separate attribute or store for each kind."
            )

    def _match_question(
        self, connection: sqlite3.Connection, question: Question, item: EncodedItem, by_content: bool
    ) -> int | None:
        """Return the id of the stored question that equals `question`, and update its media paths."""
        query = (
            f"SELECT questions.id, item, body, media, identity FROM {_QUESTION_TABLES} WHERE attribute = ?"
        )
        row = connection.execute(f"{query} AND key = ?", [question.attribute, question.key]).fetchone()
        if row is None and by_content and item.identity:  # Version 1 hashed the paths into the key.
            row = connection.execute(
                f"{query} AND identity = ? ORDER BY votes DESC, questions.id",
                [question.attribute, item.identity],
            ).fetchone()
        if row is None:
            return None
        question_id, item_id, body, encoded_media, identity = row
        stored_digests = json.loads(encoded_media) if encoded_media else {}
        if body == item.body and all(
            digest in (item.media_digests[path], UNKNOWN_DIGEST) for path, digest in stored_digests.items()
        ):
            return question_id
        if identity and identity == item.identity:
            # The stored order of the completions stays, since the votes refer to it.
            paths_by_digest = {digest: path for path, digest in item.media_digests.items()}
            moved_body = media.map_paths(json.loads(body), lambda path: paths_by_digest[stored_digests[path]])
            moved_item = encode_item(moved_body, item.media_digests.__getitem__)
            if by_content or moved_item.body == item.body:
                update_item(connection, self.salt, item_id, moved_item)
                return question_id
        raise self._make_error(question, "is already stored with other content. Use a new key or store.")

    def _insert_question(
        self, connection: sqlite3.Connection, question: Question, item: EncodedItem, overlap: float
    ) -> None:
        digest = item.digest
        register_media(connection, self.salt, item)
        connection.execute(
            "INSERT OR IGNORE INTO items (digest, body, media, identity) VALUES (?, ?, ?, ?)",
            [digest, item.body, item.encoded_media, item.identity],
        )
        notes = _encode_notes(question.extra_columns, question.completion_metadata, question.truncated)
        # Stochastic rounding of the overlap, with an offset in [0, 1) that is fixed for each item.
        rounding_offset = int.from_bytes(digest[:4]) / 2**32
        required_votes = int(overlap + rounding_offset)
        priority = question.priority or 0
        connection.execute(
            "INSERT INTO questions (key, attribute, notes, priority, draw, wanted, item) "
            "SELECT ?, ?, ?, ?, ?, ?, id FROM items WHERE digest = ?",
            [question.key, question.attribute, notes, priority, rounding_offset, required_votes, digest],
        )

    def _validate_question(self, question: Question) -> None:
        count = len(question.completions)
        if isinstance(question.completions, str) or not 1 <= count <= MAX_RANKED_COMPLETIONS:
            raise self._make_error(question, f"needs a list of 1 to {MAX_RANKED_COMPLETIONS} completions.")
        if len(question.truncated) not in (0, count):
            raise self._make_error(question, f"needs one `truncated` flag for each of {count} completions.")
        if not math.isfinite(question.priority or 0):
            raise self._make_error(question, f"has the priority {question.priority}, which must be finite.")

    def _encode_item(self, question: Question) -> EncodedItem:
        texts: list[Any] = [question.prompt, question.completions]
        if not all(isinstance(text, str) for text in (question.prompt, *question.completions)):
            texts = [
                as_messages(question.prompt or [], "user"),
                [as_messages(text, "assistant") for text in question.completions],
            ]
            texts = media.map_paths(texts, lambda path: self._resolve_media_path(question, Path(path)))
        return encode_item([*texts, question.tools], lambda path: hash_file(self.directory / path))

    def _resolve_media_path(self, question: Question, path: Path) -> str:
        """Validate `path`, and return it relative to the store's directory."""
        relative_path = media.get_relative_path(path, self.directory)
        if not (path.is_file() and media.get_content_type(relative_path)):
            suffixes = ", ".join(media.CONTENT_TYPES)
            raise self._make_error(
                question, f"refers to {path}, which must be a file that ends in {suffixes}."
            )
        return relative_path

    def _make_error(self, question: Question, problem: str) -> DataError:
        return DataError(f"{self.path}: the question {quote_value(question.key)} {problem}")


def _decode_question(
    key: str, attribute: str, priority: float, body: str, encoded_media: str | None, notes: str
) -> Question:
    prompt, completions, tools = json.loads(body)
    media_digests = json.loads(encoded_media) if encoded_media else {}
    return Question(
        key, prompt, completions, attribute, priority, tools, *_decode_notes(notes), media_digests
    )


def _encode_notes(
    extra_columns: dict[str, Any], completion_metadata: Sequence[dict[str, Any]], truncated: Sequence[bool]
) -> str:
    """Return the JSON `[extra_columns, completion_metadata]`.

    The truncation flags go into the metadata, so that they do not affect the item digests.
    """
    if any(truncated):
        completion_metadata = [
            metadata | {_TRUNCATED_KEY: bool(flag)}
            for metadata, flag in zip(completion_metadata or [{}] * len(truncated), truncated, strict=True)
        ]
    return encode_json([extra_columns, completion_metadata])


def _decode_notes(notes: str) -> tuple[dict[str, Any], Sequence[dict[str, Any]], Sequence[bool]]:
    extra_columns, completion_metadata = json.loads(notes)
    truncated = tuple(bool(metadata.pop(_TRUNCATED_KEY, False)) for metadata in completion_metadata)
    return extra_columns, completion_metadata, truncated if any(truncated) else ()


def _update_question(
    connection: sqlite3.Connection, question_id: int, question: Question, overlap: float
) -> None:
    """Update a stored question's priority and truncation flags, and return a retired one to the queue."""
    connection.execute(
        "UPDATE questions SET priority = coalesce(?2, priority), wanted = CAST(?3 + draw AS INT) "
        "WHERE id = ?1 AND (priority != ?2 OR NOT wanted)",
        [question_id, question.priority, overlap],
    )
    if not any(question.truncated):
        return
    # The first release stored no flags. Under another key, the completions may be in another order.
    query = "SELECT notes FROM questions WHERE id = ? AND key = ?"
    for (notes,) in connection.execute(query, [question_id, question.key]).fetchall():
        extra_columns, completion_metadata, _ = _decode_notes(notes)
        connection.execute(
            "UPDATE questions SET notes = ?1 WHERE id = ?2 AND notes != ?1",
            [_encode_notes(extra_columns, completion_metadata, question.truncated), question_id],
        )
