"""One annotator's view of a label store: their pending questions, and their responses (votes and skips)."""

import json
import re
import sqlite3
import unicodedata
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

from preferent.data.errors import quote_value
from preferent.data.label_store.store import LabelStore
from preferent.errors import DataError

MAX_NAME_LENGTH = 60
_SELECT_PENDING = "SELECT item, id, wanted - votes FROM questions WHERE votes < wanted AND NOT instr(seen, ?)"
_SKIP_TABLES = (
    "replies JOIN questions ON questions.id = question "
    "WHERE labeller = ?1 AND NOT undone AND scores IS NULL AND wanted"
)
# Keyboards and pasted text add these invisibly.
_DIRECTION_MARKS = re.compile("[\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
# Persian, Indic and Mongolian spelling and emoji need these, which `str.isprintable` rejects.
_JOINERS = re.compile("[\u180e\u200c\u200d]")


class PendingQuestion(NamedTuple):
    """A question that needs more votes.

    An item is a prompt with its completions, which has one question for each attribute.
    """

    item_id: int
    question_id: int
    missing_votes: int


class AnnotatorHistory(NamedTuple):
    vote_count: int
    skip_count: int
    last_idempotency_key: str | None


class AnnotatorSession:
    """Names that differ only in case or whitespace identify the same annotator."""

    def __init__(self, store: LabelStore, name: str) -> None:
        self.name = " ".join(unicodedata.normalize("NFC", _DIRECTION_MARKS.sub("", name)).split())
        visible_name = _JOINERS.sub("", self.name).strip()
        if not (visible_name and visible_name.isprintable() and len(self.name) <= MAX_NAME_LENGTH):
            raise DataError(
                f"{quote_value(name)} is not a valid annotator name. "
                f"Use 1 to {MAX_NAME_LENGTH} printable characters."
            )
        self.normalized_name = self.name.casefold()
        self._store, self._database = store, store.database
        self._annotator_id = 0

    def list_pending_questions(self, limit: int) -> list[PendingQuestion]:
        """Return the first `limit` pending questions to which this annotator has not responded."""
        rows = self._database.fetch_all(
            f"{_SELECT_PENDING} ORDER BY priority DESC, item, id LIMIT ?", self._get_id_pattern(), limit
        )
        return [PendingQuestion(*row) for row in rows]

    def list_pending_for_item(self, item_id: int) -> list[PendingQuestion]:
        """Return the pending questions about one item to which this annotator has not responded."""
        rows = self._database.fetch_all(
            f"{_SELECT_PENDING} AND item = ? ORDER BY id", self._get_id_pattern(), item_id
        )
        return [PendingQuestion(*row) for row in rows]

    def find_skipped_question(self, after_id: int) -> int | None:
        """Return the lowest id above `after_id` among the questions that this annotator has skipped."""
        return self._database.fetch_one(
            f"SELECT min(question) FROM {_SKIP_TABLES} AND question > ?2", self._get_annotator_id(), after_id
        )[0]

    def can_respond(self, question_id: int) -> bool:
        """Whether the question is not retired, and has no response from this annotator."""
        row = self._database.fetch_one(
            "SELECT 1 FROM questions WHERE id = ? AND wanted AND NOT instr(seen, ?)",
            question_id,
            self._get_id_pattern(),
        )
        return row is not None

    def get_item_id(self, question_id: int) -> int:
        return self._database.fetch_one("SELECT item FROM questions WHERE id = ?", question_id)[0]

    def get_display_order(self, question_id: int) -> list[int]:
        """Return a permutation of the completions that depends only on the store, item and annotator."""
        completion_count = len(self._store.get_question(question_id).completions)
        rng = Random(f"{self._store.salt} {self.get_item_id(question_id)} {self.normalized_name}")
        return rng.sample(range(completion_count), completion_count)

    def submit_vote(self, idempotency_key: str, question_id: int, scores: Sequence[int] | None) -> bool:
        """Save `scores`, which are in display order, or a skip if they are None.

        It replaces an earlier skip. Returns False, and saves nothing, if the annotator has voted under
        another `idempotency_key`.
        """
        write_vote = self.prepare_vote(idempotency_key, question_id, scores)
        with self._database.begin_transaction() as connection:
            return write_vote(connection)

    def prepare_vote(
        self, idempotency_key: str, question_id: int, scores: Sequence[int] | None
    ) -> Callable[[sqlite3.Connection], bool]:
        """Validate the arguments of `submit_vote`, and return a function that writes it in a transaction."""
        display_order = self.get_display_order(question_id)
        encoded_scores = None
        if scores is not None:
            count = len(display_order)
            if len(scores) != count or not all(0 <= score <= count for score in scores):
                raise DataError(f"Give each of the {count} completions a score from 0 to {count}.")
            encoded_scores = json.dumps(
                [score for _, score in sorted(zip(display_order, scores, strict=True))]
            )

        def write_vote(connection: sqlite3.Connection) -> bool:
            connection.execute(
                "INSERT OR IGNORE INTO labellers (name, folded) VALUES (?, ?)",
                [self.name, self.normalized_name],
            )
            connection.execute(
                "UPDATE replies SET undone = 1 WHERE question = ? AND labeller = ? AND NOT undone "
                "AND scores IS NULL AND NOT EXISTS (SELECT 1 FROM replies WHERE ticket = ?)",
                [question_id, self._get_annotator_id(), idempotency_key],
            )
            connection.execute(
                "INSERT OR IGNORE INTO replies (ticket, question, labeller, scores, shown) "
                "VALUES (?, ?, ?, ?, ?)",
                [
                    idempotency_key,
                    question_id,
                    self._get_annotator_id(),
                    encoded_scores,
                    json.dumps(display_order),
                ],
            )
            _update_response_counts(connection, question_id)
            return self._find_question_id(idempotency_key) == question_id

        return write_vote

    def undo_vote(self, idempotency_key: str) -> int | None:
        """Retract this annotator's response with `idempotency_key`, if any, and return its question's id."""
        with self._database.begin_transaction() as connection:
            if (question_id := self._find_question_id(idempotency_key)) is not None:
                connection.execute("UPDATE replies SET undone = 1 WHERE ticket = ?", [idempotency_key])
                _update_response_counts(connection, question_id)
        return question_id

    def get_history(self) -> AnnotatorHistory:
        responses = "replies WHERE labeller = ?1 AND NOT undone"
        row = self._database.fetch_one(
            f"SELECT (SELECT count(*) FROM {responses}) "
            f"- (SELECT count(*) FROM {responses} AND scores IS NULL), "
            f"(SELECT count(*) FROM {_SKIP_TABLES}), "
            f"(SELECT ticket FROM {responses} ORDER BY id DESC LIMIT 1)",
            self._get_annotator_id(),
        )
        return AnnotatorHistory(*row)

    def _get_annotator_id(self) -> int:
        """Return the annotator's row id, or 0 before their first response."""
        if not self._annotator_id:
            row = self._database.fetch_one("SELECT id FROM labellers WHERE folded = ?", self.normalized_name)
            self._annotator_id = row[0] if row else 0
        return self._annotator_id

    def _get_id_pattern(self) -> str:
        return f",{self._get_annotator_id()},"

    def _find_question_id(self, idempotency_key: str) -> int | None:
        row = self._database.fetch_one(
            "SELECT question FROM replies WHERE ticket = ? AND labeller = ?",
            idempotency_key,
            self._get_annotator_id(),
        )
        return row[0] if row else None


def _update_response_counts(connection: sqlite3.Connection, question_id: int) -> None:
    """Recompute a question's denormalized vote count, response count and respondent ids."""
    responses = connection.execute(
        "SELECT labeller, scores IS NOT NULL FROM replies WHERE question = ? AND NOT undone ORDER BY 1",
        [question_id],
    ).fetchall()
    vote_count = sum(is_vote for _, is_vote in responses)
    respondent_ids = "".join(f",{annotator_id}" for annotator_id, _ in responses) + ","
    connection.execute(
        "UPDATE questions SET votes = ?, replies = ?, seen = ? WHERE id = ?",
        [vote_count, len(responses), respondent_ids, question_id],
    )
