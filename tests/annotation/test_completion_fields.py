"""Truncation flags, reasoning and tool calls, from the data through the store to the export."""

import sqlite3
from contextlib import closing

import pytest

import preferent
from preferent.data.reader import read_dataset
from tests.annotation.scripted import submit_votes
from tests.tiny import make_assistant_message, make_user_message

TOOL_CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
COMPLETE = [
    make_assistant_message("please wait")
    | {"reasoning_content": "Check the tide.", "tool_calls": [TOOL_CALL]}
]
TRUNCATED = [make_assistant_message("") | {"reasoning_content": "The user asks"}]


def make_rows(completions, truncated):
    return [
        {"prompt": [make_user_message(f"Q{index}")], "responses": completions, "cut": truncated}
        for index in range(6)
    ]


@pytest.mark.parametrize("question_type", ["auto", "pairs", "good-bad"])
@pytest.mark.parametrize(
    "completions", [[TRUNCATED, COMPLETE], [COMPLETE, [make_assistant_message("no")], TRUNCATED]]
)
def test_fields_stay_with_their_completion(build_store, tmp_path, completions, question_type):
    rows = make_rows(completions, [completion == TRUNCATED for completion in completions])
    store = build_store(rows, ask=question_type)
    submit_votes(store)
    preferent.labels.export(store.path, out=tmp_path / "labels.jsonl")
    expected_completions = read_dataset(make_rows(completions, None))[0].completions
    for source in (store.path, tmp_path / "labels.jsonl"):
        flags = [
            (completion, example.is_truncated(index))
            for example in read_dataset(source)
            for index, completion in enumerate(example.completions)
        ]
        assert all(flag == (completion == TRUNCATED) for completion, flag in flags)
        assert {str(completion) for completion, _ in flags} == set(map(str, expected_completions))
        assert (COMPLETE, False) in flags and (TRUNCATED, True) in flags


def test_store_without_flags_keeps_votes_and_gains_flags(build_store):
    store = build_store(make_rows([TRUNCATED, COMPLETE], None))
    submit_votes(store)
    with closing(sqlite3.connect(store.path)) as connection:
        assert connection.execute("SELECT DISTINCT notes FROM questions").fetchall() == [("[{},[]]",)]
    store = build_store(make_rows([TRUNCATED, COMPLETE], [True, False]))
    assert store.get_progress()[:3] == (6, 6, 6)
    assert [(example.completions, example.truncated) for example in read_dataset(store.path)] == 6 * [
        ((COMPLETE, TRUNCATED), (False, True))
    ]
