import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.records import Question
from preferent.data.label_store.store import LabelStore
from preferent.data.reader import read_dataset
from preferent.errors import DataError


@pytest.fixture
def store(tmp_path):
    with LabelStore(tmp_path / "task.labels") as store:
        yield store


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["vote", "skip", "undo"]), st.integers(0, 7)), max_size=25))
def test_repeated_requests_leave_one_response_per_annotator_and_question(tmp_path_factory, requests):
    with LabelStore(tmp_path_factory.mktemp("store") / "task.labels") as store:
        store.add_questions(Question(key, "Q", ["a", "b"]) for key in "12")
        store.configure(overlap=2)
        expected_responses, used_keys = {}, set()  # (name, question_id) -> (idempotency_key, action)
        for action, idempotency_key in requests:
            name, question_id = f"s{idempotency_key % 2}", idempotency_key // 2 % 2 + 1
            session = AnnotatorSession(store, name)
            if action == "undo":
                session.undo_vote(str(idempotency_key))
                expected_responses = {
                    pair: response
                    for pair, response in expected_responses.items()
                    if response[0] != idempotency_key
                }
                continue
            session.submit_vote(str(idempotency_key), question_id, [1, 0] if action == "vote" else None)
            _, previous_action = expected_responses.get((name, question_id), (None, None))
            if idempotency_key not in used_keys and previous_action != "vote":
                expected_responses[name, question_id] = idempotency_key, action
                used_keys.add(idempotency_key)
        votes = [(vote.annotator, int(label.key)) for label in store.iterate_labels() for vote in label.votes]
        assert sorted(votes) == sorted(
            pair for pair, (_, action) in expected_responses.items() if action == "vote"
        )
        assert store.get_settings().vote_count == len(votes)
        assert store.get_progress().skip_count == len(expected_responses) - len(votes)


def test_add_questions_is_atomic(store):
    store.add_questions([Question("1", "Q", ["a", "b"])])
    with pytest.raises(DataError, match="other content"):
        store.add_questions([Question("2", "Q", ["a", "b"]), Question("1", "Q", ["a", "c"])])
    assert store.get_progress().question_count == 1


def test_submit_vote_rejects_wrong_score_count(store):
    store.add_questions([Question("1", "Q", ["a", "b"])])
    with pytest.raises(DataError, match="score from 0 to 2"):
        AnnotatorSession(store, "scripted").submit_vote("0", 1, [1, 0, 0])


def test_reading_store_without_labels_raises(store):
    with pytest.raises(DataError, match=r"nothing is labell?ed yet"):
        read_dataset(store.path)


def test_newer_version_and_foreign_files_are_rejected_unmodified(store, tmp_path):
    store.database.fetch_all("PRAGMA user_version = 3")
    (tmp_path / "text.labels").write_text("Some notes, and no database at all.")
    with closing(sqlite3.connect(tmp_path / "other.labels", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE t (x)")
    for name, message in {
        "task": "Upgrade",
        "text": "not a label store",
        "other": "not a label store",
    }.items():
        path = tmp_path / f"{name}.labels"
        original_bytes = path.read_bytes()
        with pytest.raises(DataError, match=message):
            LabelStore(path)
        assert path.read_bytes() == original_bytes
