"""Each layout, in the columns of a public dataset that has it, against its canonical rows."""

import json

import pytest

from preferent.data.reader import read_dataset
from preferent.data.records import Comparison, Example, compute_prompt_key
from preferent.errors import ConfigError, DataError
from tests.data.rows import (
    make_assistant_message,
    make_system_message,
    make_user_message,
    read_canonical_rows,
    save_rows,
)

PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
CHAT = {
    "prompt": [make_user_message("Q")],
    "chosen": [make_assistant_message("good")],
    "rejected": [make_assistant_message("bad")],
}
SIDES = {"prompt": "Q", "response_a": "bad", "response_b": "good"}
NUMBERED = {"prompt": "Q", "response1": "bad", "response2": "good"}
TIE = {"prompt": "Q", "chosen": "bad", "rejected": "good", "preference": 0.5}
CONVERSATIONS = {
    "chosen": [make_user_message("Q"), make_assistant_message("good")],
    "rejected": [make_user_message("Q"), make_assistant_message("bad")],
}
TOOL = {"name": "add", "parameters": {"type": "object"}}
CALL = make_assistant_message("") | {
    "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}]
}
TOOLS = [{"type": "function", "function": TOOL}]

LAYOUTS = {
    "both a prompt and a question": ([PAIR | {"question": "other"}], [PAIR | {"question": "other"}]),
    "UltraFeedback": ([CONVERSATIONS | {"prompt": "Q"}], [CHAT]),
    "completions that repeat a message prompt": (
        [CONVERSATIONS | {"prompt": [make_user_message("Q")]}],
        [CHAT],
    ),
    "a system prompt with complete conversations": (
        [
            CONVERSATIONS | {"prompt": [make_system_message("S")]},
            CONVERSATIONS | {"prompt": [make_system_message("S"), make_user_message("Q")]},
        ],
        [CHAT | {"prompt": [make_system_message("S"), make_user_message("Q")]}] * 2,
    ),
    "a greeting before the first question": (
        [{side: [make_assistant_message("Hi"), *turns] for side, turns in CONVERSATIONS.items()}],
        [CHAT | {"prompt": [make_assistant_message("Hi"), make_user_message("Q")]}],
    ),
    "sides that diverge at a user turn": (
        [
            {
                side: [
                    make_user_message("Q"),
                    make_assistant_message("A"),
                    make_user_message(side),
                    make_assistant_message("B"),
                ]
                for side in CONVERSATIONS
            }
        ],
        [
            {"prompt": [make_user_message("Q")]}
            | {
                side: [make_assistant_message("A"), make_user_message(side), make_assistant_message("B")]
                for side in CONVERSATIONS
            }
        ],
    ),
    "implicit text": (
        [{"chosen": "The sky is blue.", "rejected": "The sky is black."}],
        [{"prompt": "The sky is", "chosen": " blue.", "rejected": " black."}],
    ),
    "implicit text in lines": (
        [{"chosen": "Q?\nIt is 4", "rejected": "Q?\nIt is 45"}],
        [{"prompt": "Q?\n", "chosen": "It is 4", "rejected": "It is 45"}],
    ),
    "an HH completion that contains a marker": (
        [
            {
                "chosen": "Human: Q\n\nAssistant: a\n\nAssistant: b",
                "rejected": "Human: Q\r\n\r\nAssistant: bad",
            }
        ],
        [CHAT | {"chosen": [make_assistant_message("a\n\nAssistant: b")]}],
    ),
    "an HH prompt": (
        [{"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " good", "rejected": " bad"}],
        [CHAT],
    ),
    "Alpaca pairs": (
        [{"instruction": "Do", "input": "this", "chosen": "good", "rejected": "bad"}],
        [PAIR | {"prompt": "Do\n\nthis"}],
    ),
    "Orca with history": (
        [{"system": "S", "history": [["u", "a"]], "question": "Q", "chosen": "good", "rejected": "bad"}],
        [
            CHAT
            | {
                "prompt": [
                    make_system_message("S"),
                    make_user_message("u"),
                    make_assistant_message("a"),
                    make_user_message("Q"),
                ]
            }
        ],
    ),
    "Stack Exchange": ([{"question": "Q", "response_j": "good", "response_k": "bad"}], [PAIR]),
    "scores that follow a swap": (
        [PAIR | {"preference": 0.3, "score_chosen": 1, "score_rejected": 2}],
        [TIE | {"preference": 0.7, "score_chosen": 2, "score_rejected": 1}],
    ),
    "OpenAI tool calls": (
        [
            {
                "input": {"messages": [make_user_message("Q")], "tools": TOOLS},
                "preferred_output": [
                    make_assistant_message(None)
                    | {"tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1}'}}]}
                ],
                "non_preferred_output": [make_assistant_message("bad")],
            }
        ],
        [CHAT | {"chosen": [CALL], "tools": TOOLS}],
    ),
    "ShareGPT tool calls": (
        [
            {
                "conversations": [
                    {"from": "human", "value": "Q"},
                    {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
                    {"from": "observation", "value": "2"},
                    {"from": "gpt", "value": "A"},
                ],
                "tools": json.dumps([TOOL]),
            }
        ],
        [
            {
                "messages": [
                    make_user_message("Q"),
                    CALL,
                    {"role": "tool", "content": "2"},
                    make_assistant_message("A"),
                ],
                "tools": TOOLS,
            }
        ],
    ),
    "Arena conversations": (
        [
            {
                "conversation_a": [
                    make_user_message("Q"),
                    make_assistant_message("a1"),
                    make_user_message("R"),
                    make_assistant_message("a2"),
                ],
                "conversation_b": [
                    make_user_message("Q") | {"num_tokens": 1},
                    make_assistant_message("b1"),
                    make_user_message("R"),
                    make_assistant_message("b2"),
                ],
                "winner": "model_b",
                "judge": "u7",
            }
        ],
        [
            CHAT
            | {
                "chosen": [
                    make_assistant_message("b1"),
                    make_user_message("R"),
                    make_assistant_message("b2"),
                ],
                "rejected": [
                    make_assistant_message("a1"),
                    make_user_message("R"),
                    make_assistant_message("a2"),
                ],
            }
            | {"labeller": "u7"}
        ],
    ),
    "Arena turns in cells": (
        [
            {"prompt": '["Q","R"]', "response_a": '["a1","a2"]', "response_b": '["b1","b2"]'}
            | {"winner_model_a": 1, "winner_model_b": 0, "winner_tie": 0}
        ],
        [
            CHAT
            | {
                "chosen": [
                    make_assistant_message("a1"),
                    make_user_message("R"),
                    make_assistant_message("a2"),
                ],
                "rejected": [
                    make_assistant_message("b1"),
                    make_user_message("R"),
                    make_assistant_message("b2"),
                ],
            }
        ],
    ),
    "winners in words": (
        [
            SIDES | {"winner": phrase}
            for phrase in ("B", "Response B", "model_b", "right", "B>A", "tie (bothbad)")
        ],
        [PAIR] * 5 + [TIE],
    ),
    "a winner named by its model": (
        [SIDES | {"model_a": "x", "model_b": "y", "winner": "y"}],
        [PAIR | {"model_a": "x", "model_b": "y"}],
    ),
    "completions numbered from 0": (
        [{"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1}],
        [PAIR],
    ),
    "completions numbered from 1": ([NUMBERED | {"label": label} for label in (2, "tie")], [PAIR, TIE]),
    "labels 0 and 1": (
        [SIDES | {"label": 1}, SIDES | {"response_a": "good", "response_b": "bad", "label": 0.0}],
        [PAIR, PAIR],
    ),
    "AlpacaFarm": ([NUMBERED | {"preference": 2}], [PAIR]),
    "votes in columns": (
        [NUMBERED | {"annotator1": 2, "annotator2": 2, "annotator3": 0, "annotator4": 1, "annotator5": None}],
        [PAIR | {"preference": 0.625, "votes": [1, 1, 0.5, 0]}],
    ),
    "votes in a list": ([SIDES | {"votes": ["b", "tie"]}], [PAIR | {"preference": 0.75, "votes": [1, 0.5]}]),
    "counts of votes": ([SIDES | {"votes_a": 1, "votes_b": 4}], [PAIR | {"preference": 0.8}]),
    "a score for each side": ([SIDES | {"score_a": 9, "score_b": 10}], [PAIR]),
    "HelpSteer3": (
        [
            {
                "context": [make_user_message("Q")],
                "response1": "good",
                "response2": "bad",
                "overall_preference": -2,
            }
        ],
        [CHAT],
    ),
    "SHP, where 1 is A": (
        [{"history": "Q", "human_ref_A": "good", "human_ref_B": "bad", "labels": 1}],
        [PAIR],
    ),
    "the rank of each completion": ([{"prompt": "Q", "responses": ["bad", "good"], "ranks": [2, 1]}], [PAIR]),
    "an unscored and a duplicate completion": (
        [{"prompt": "Q", "responses": ["bad", "?", "good", "bad"], "scores": [4, None, 3, 0]}],
        [PAIR],
    ),
    "Nectar": (
        [
            {
                "prompt": "\n\nHuman: Q\n\nAssistant: ",
                "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}],
            }
        ],
        [CHAT],
    ),
    "HelpSteer ratings in non-adjacent rows": (
        [
            {"prompt": "Q", "response": "bad", "helpfulness": 1},
            {"prompt": "alone", "response": "x", "helpfulness": 4},
            {"prompt": "Q", "response": "good", "helpfulness": 3},
        ],
        [PAIR | {"score_chosen": 3, "score_rejected": 1}],
    ),
    "good and bad": (
        [{"prompt": "Q", "completion": "A", "label": label} for label in (True, "FALSE", 0, "good")],
        [{"prompt": "Q", "completion": "A", "label": label} for label in (True, False, False, True)],
    ),
    "a conversation with a binary label": (
        [
            {
                "messages": [
                    make_user_message("Q"),
                    make_assistant_message("A"),
                    make_user_message("R"),
                    make_assistant_message("B"),
                ],
                "kto_tag": False,
            }
        ],
        [
            {
                "prompt": [make_user_message("Q"), make_assistant_message("A"), make_user_message("R")],
                "completion": [make_assistant_message("B")],
                "label": False,
            }
        ],
    ),
    "a winner column left empty": ([SIDES | {"winner": ""}], [SIDES | {"original_winner": ""}]),
    "samples of several sizes": (
        [{"prompt": "Q", "responses": list(texts), "answer": "4"} for texts in ("abc", "aba")],
        [
            {"prompt": "Q", "responses": ["a", "b", "c"], "answer": "4"},
            {"prompt": "Q", "response_a": "a", "response_b": "b", "answer": "4"},
        ],
    ),
    "scored samples of several sizes": (
        [
            SIDES | {"score_a": 0, "score_b": 1},
            {"prompt": "Q", "responses": ["bad", "good"], "scores": [0, 1]},
        ],
        [PAIR, PAIR],
    ),
    "one scored sample per prompt": (
        [{"prompt": "Q", "responses": ["A"], "scores": [1]}],
        [{"prompt": "Q", "completion": "A", "scores": [1]}],
    ),
    "scored demonstrations": (
        [{"prompt": "Q", "completion": "A", "score": 1.5}],
        [{"prompt": "Q", "completion": "A", "original_score": 1.5}],
    ),
    "a ground truth that must not become a winner": (
        [{"prompt": "Q", "responses": ["bad", "good"], "label": "a"}],
        [SIDES | {"original_label": "a"}],
    ),
    "GSM8K": (
        [{"question": "Q", "answer": "#### 4"}],
        [{"prompt": "Q", "completion": "#### 4", "answer": "#### 4"}],
    ),
    "MATH": (
        [{"problem": "Q", "solution": "so 4", "answer": "4"}],
        [{"prompt": "Q", "completion": "so 4", "solution": "so 4", "answer": "4"}],
    ),
    "Dolly": (
        [{"instruction": "Q", "context": "C", "response": "A"}],
        [{"prompt": "Q\n\nC", "completion": "A"}],
    ),
    "UltraChat": ([{"prompt": "Q", "messages": [make_user_message("Q"), make_assistant_message("A")]}],) * 2,
    "text": ([{"text": " A story. "}],) * 2,
    "prompts with columns for rewards": ([{"prompt": "Q", "context": {"n": 1}, "label": "4"}],) * 2,
    "prompts as messages": (
        [{"messages": [make_user_message("Q")], "truth": 4}],
        [{"prompt": [make_user_message("Q")], "truth": 4}],
    ),
    "a clip part": ([{"prompt": [make_user_message([{"type": "clip", "path": "a.gif"}])]}],) * 2,
}


@pytest.mark.parametrize(("table", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_layout_gives_canonical_rows_that_round_trip(table, expected):
    assert read_canonical_rows(table) == expected
    assert read_canonical_rows(expected) == expected


INVALID_TABLES = {
    "a misspelled side": (
        [{"prompt": "Q", "chosen": "a", "rejcted": "b"}],
        ["rejcted", "--columns rejected="],
    ),
    "a null list": ([{"prompt": "Q", "responses": None, "answer": "4"}], ["'responses'", "missing"]),
    "a null completion": ([PAIR, PAIR | {"chosen": None}], ["row 2", "'chosen'", "missing"]),
    "a missing prompt": ([PAIR, {"chosen": "a", "rejected": "b"}], ["row 2", "'prompt'"]),
    "a label on later rows only": ([SIDES, SIDES | {"winner": "a"}], ["row 2", "'winner'"]),
    "a prompt under another name": (
        [{"id": "x", "Frage": "Q", "chosen": "a", "rejected": "b"}],
        ["prompt='Frage'"],
    ),
    "a list as NumPy prints it": ([{"prompt": "Q", "responses": "['a' 'b']"}], ["'responses'", "JSON"]),
    "two prompts": ([{"question": "Q", "query": "R"}], ["'question', 'query'", "--columns prompt="]),
    "two winners": ([SIDES | {"better_response_id": 0, "safer_response_id": 1}], ["--columns winner="]),
    "0, 1 and 2 for a and b": ([SIDES | {"label": n} for n in range(3)], ["'label'", "winner_index"]),
    "0 and 1 for 1 and 2": ([NUMBERED | {"label": n} for n in range(2)], ["'label'", "winner_number"]),
    "an index or a probability": ([SIDES | {"preference": n} for n in range(2)], ["preference='preference'"]),
    "a scale with no sign": ([NUMBERED | {"overall_preference": 1}], ["--columns lean="]),
    "an unknown winner": ([SIDES | {"winner": "c"}], ["row 1", "'winner'", "'c'"]),
    "a third completion": ([SIDES | {"response_c": "x", "winner": "a"}], ["'response_c'"]),
    "a ranking from 1": ([{"prompt": "Q", "responses": ["a", "b"], "ranking": [2, 1]}], ["ranks='ranking'"]),
    "too few scores": (
        [{"prompt": "Q", "responses": ["a", "b"], "scores": [1]}],
        ["'scores'", "2 completions"],
    ),
    "thousands or decimals": ([SIDES | {"score_a": "1,234", "score_b": 5}], ["'score_a'", "1,234"]),
    "ratings as labels": ([{"prompt": "Q", "completion": "A", "label": 4}], ["'label'", "--columns score="]),
    "labeled steps": ([{"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}], ["steps"]),
    "an unknown role": ([{"messages": [{"role": "narrator", "content": "x"}]}], ["'messages'", "narrator"]),
    "a list as a completion": ([PAIR | {"chosen": ["a", "b"]}], ["'chosen'", "not a message"]),
    "nothing usable": ([PAIR | {"chosen": "bad"}], ["identical completions: 1"]),
    "a transcript on one side": (
        [{"chosen": "Human: Q\n\nAssistant: a", "rejected": "Human: Q"}],
        ["only one side"],
    ),
    "no object": ([PAIR, "text"], ["row 2", "not a row"]),
    "bytes": ([PAIR | {"image": b"\x89PNG"}], ["row 1", "bytes"]),
}


@pytest.mark.parametrize(("table", "phrases"), INVALID_TABLES.values(), ids=INVALID_TABLES)
def test_error_names_location_and_fix(table, phrases):
    with pytest.raises(DataError) as error_info:
        read_dataset(table)
    assert [phrase for phrase in phrases if phrase not in str(error_info.value)] == []


def test_columns_option_maps_arbitrary_names():
    table = [{"Topic": "Q", "left": "bad", "right": "good", "prompt": "id-1", "pick": 1, "x": "b", "y": "b"}]
    sides = ["prompt=topic", "response_a=left", "response_b=right"]
    (row,) = read_canonical_rows(table, *sides, "winner_index=pick")
    assert row == PAIR | {"original_prompt": "id-1", "x": "b", "y": "b"}
    assert read_canonical_rows(table, *sides, "winner_number=pick")[0]["chosen"] == "bad"
    assert read_canonical_rows(table, *sides, "votes=x,y")[0]["votes"] == [1, 1]
    assert (
        read_dataset([{"prompt": "Q", "completion": "A", "label": "math"}], {"label": ""}).kind
        == "demonstrations"
    )


@pytest.mark.parametrize(
    ("columns", "error_class"),
    [
        (["prompt"], ConfigError),
        (["promt=x"], ConfigError),
        (["prompt=nowhere"], DataError),
        (["chosen=prompt", "rejected=prompt"], ConfigError),
    ],
)
def test_invalid_columns_option_raises(columns, error_class):
    with pytest.raises(error_class, match="--columns"):
        read_dataset([PAIR], columns)


def test_prompt_ends_at_last_common_turn():
    prefix = "\n\nHuman: One?\n\nAssistant: Yes.\n\nHuman: Two?\n\nAssistant: "
    (example,) = read_dataset([{"chosen": prefix + "Yes, it is.", "rejected": prefix + "Yesterday."}])
    assert example.prompt == [
        make_user_message("One?"),
        make_assistant_message("Yes."),
        make_user_message("Two?"),
    ]
    assert example.completions == (
        [make_assistant_message("Yes, it is.")],
        [make_assistant_message("Yesterday.")],
    )


def test_dropped_rows_are_counted_by_reason():
    arena = {"prompt": '["Q"]', "response_a": '["a"]', "response_b": '["b"]', "winner": "a"}
    defects = [
        {"winner": None},
        {"response_b": '["a"]'},
        {"response_b": "[null]"},
        {"response_b": '["half an emoji \\ud83d"]'},
        {
            "response_a": [make_user_message("Q"), make_assistant_message("a")],
            "response_b": [make_user_message("R"), make_assistant_message("b")],
        },
    ]
    data = read_dataset([arena] + [arena | defect for defect in defects])
    assert (data.row_count, len(data), list(data.drop_counts.values())) == (6, 1, [1] * 5)


def test_grouped_pairs_are_joined_with_per_comparison_columns():
    table = [
        PAIR | {"group": "g", "labeller": "ann"},
        PAIR | {"prompt": "another", "group": "g"},
        PAIR | {"chosen": "best", "rejected": "good", "preference": 0.75, "group": "g", "labeller": "bo"},
    ]
    joined, ungrouped = read_dataset(table)
    assert joined.completions == ("good", "bad", "best")
    assert joined.comparisons == (Comparison(0, 1), Comparison(2, 0, 0.75))
    assert (joined.extra_columns, joined.location, ungrouped.location) == ({"group": "g"}, "row 1", "row 2")
    assert read_canonical_rows(table) == [table[0], table[2], table[1]]


def test_wrong_kind_error_suggests_suitable_command(tmp_path):
    data = read_dataset(save_rows([{"prompt": "Q", "left": "a"}], tmp_path / "mine.csv"))
    data.require_kind("prompts", "comparisons", command="sample")
    with pytest.raises(DataError, match=r"mine\.csv holds prompts.*preferent dpo.*preferent sample.*'left'"):
        data.require_kind("comparisons", command="dpo")


def test_prompt_key_is_independent_of_representation():
    equivalent_examples = [
        Example(" Q\n", ("a", "b")),
        Example([make_user_message("Q")]),
        Example(
            [],
            (
                [
                    make_user_message("Q"),
                    make_assistant_message("a"),
                    make_user_message("R"),
                    make_assistant_message("b"),
                ],
            ),
        ),
    ]
    assert {compute_prompt_key(example) for example in equivalent_examples} == {
        compute_prompt_key(Example("Q"))
    }
    assert compute_prompt_key(Example("Q")) != compute_prompt_key(
        Example([make_system_message("S"), make_user_message("Q")])
    )
    assert compute_prompt_key(Example("", ("a", "b"))) == compute_prompt_key(Example("", ("b", "a")))
    assert compute_prompt_key(Example("", ("a", "b"))) != compute_prompt_key(Example("", ("a", "c")))
