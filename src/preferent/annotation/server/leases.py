"""Leases on questions, so that concurrent annotators give a question no more votes than it requires."""

import time
from collections import Counter
from typing import NamedTuple

from preferent.data.label_store.annotator_session import AnnotatorSession

LEASE_SECONDS = 600
_RELOAD_GRACE_SECONDS = 10


class Lease(NamedTuple):
    question_ids: list[int]
    expiry_time: float  # On the monotonic clock.


class LeaseManager:
    """Leases are kept in memory. Losing one costs at most a redundant vote, which still counts.

    Call every method from the server's event loop, which also commits the votes.
    """

    def __init__(self) -> None:
        self._leases: dict[str, Lease] = {}  # By normalized annotator name.

    def acquire_questions(self, session: AnnotatorSession) -> list[int]:
        """Renew or create the annotator's lease, and return its question ids in serving order."""
        now = time.monotonic()
        self._leases = {name: lease for name, lease in self._leases.items() if lease.expiry_time > now}
        question_ids = [
            question_id for question_id in self._pop_lease(session) if session.can_respond(question_id)
        ]
        question_ids = question_ids or self._select_questions(session)
        self._set_lease(session, question_ids, LEASE_SECONDS)
        return question_ids

    def undo_vote(self, session: AnnotatorSession, idempotency_key: str) -> None:
        """Retract a response, and put its question at the front of the annotator's lease."""
        if (question_id := session.undo_vote(idempotency_key)) is not None:
            question_ids = list(dict.fromkeys([question_id, *self._pop_lease(session)]))
            self._set_lease(session, question_ids, LEASE_SECONDS)

    def shorten_lease(self, session: AnnotatorSession) -> None:
        """Let the lease of a closed page expire soon, unless the page is only being reloaded."""
        self._set_lease(session, self._pop_lease(session), _RELOAD_GRACE_SECONDS)

    def _select_questions(self, session: AnnotatorSession) -> list[int]:
        """Return all available questions of the first item that has one, so that it is read only once."""
        lease_counts = Counter(
            question_id for lease in self._leases.values() for question_id in lease.question_ids
        )
        for candidate in session.list_pending_questions(len(lease_counts) + 1):
            if candidate.missing_votes > lease_counts[candidate.question_id]:
                return [
                    pending.question_id
                    for pending in session.list_pending_for_item(candidate.item_id)
                    if pending.missing_votes > lease_counts[pending.question_id]
                ]
        return []

    def _set_lease(self, session: AnnotatorSession, question_ids: list[int], duration_seconds: float) -> None:
        if question_ids:
            self._leases[session.normalized_name] = Lease(question_ids, time.monotonic() + duration_seconds)

    def _pop_lease(self, session: AnnotatorSession) -> list[int]:
        lease = self._leases.pop(session.normalized_name, None)
        return lease.question_ids if lease else []
