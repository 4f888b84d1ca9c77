"""Loss masks, reasoning, typed parts and tool calls in other tools' message formats."""

import json

import pytest

from preferent.data.reader import read_dataset
from preferent.data.records import compute_prompt_key, serialize_text
from preferent.errors import DataError
from tests.data.rows import (
    LAYOUT_CASES,
    make_assistant_message,
    make_system_message,
    make_user_message,
    read_canonical_rows,
    save_rows,
)

MASKED = {"weight": 0}
MASK_KEYS = [
    "weight",
    "loss",
    "train",
    "trainable",
    "training",
    "loss_weight",
    "step_loss_mask",
    "loss_scale",
]


def make_call(port, **fields):
    return fields | {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


def make_result(content, **fields):
    return {"role": "tool", "content": content} | fields


def read_turns(*turns):
    (row,) = read_canonical_rows(
        [{"messages": [make_user_message("Q"), *turns, make_assistant_message("End.")]}]
    )
    assert read_canonical_rows([row]) == [row]
    return row["messages"][1:-1]


@pytest.mark.parametrize("name", MASK_KEYS)
@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), (0.0, 1.0), ("false", None)])
def test_every_mask_key_becomes_weight_zero(name, off, on):
    turns = read_turns(
        make_assistant_message("A") | {name: off},
        make_user_message("R") | {name: off},
        make_assistant_message("B") | {name: on},
    )
    assert turns == [
        make_assistant_message("A") | MASKED,
        make_user_message("R"),
        make_assistant_message("B"),
    ]


def test_mask_is_parsed_from_file_and_from_inverted_key():
    (example,) = read_dataset(LAYOUT_CASES / "masked-turn.jsonl")
    assert example.completions[0][1::2] == [
        make_assistant_message("Sixteen.") | MASKED,
        make_assistant_message("Seventeen."),
    ]
    assert read_turns(
        make_assistant_message("A") | {"masked": True}, make_assistant_message("B") | {"masked": False}
    ) == [
        make_assistant_message("A") | MASKED,
        make_assistant_message("B"),
    ]


@pytest.mark.parametrize("fields", [{"loss_weight": 0.5}, {"train_detail": [{"begin_offset": 0}]}])
def test_partial_mask_is_rejected(fields):
    with pytest.raises(DataError, match=f"row 1, column 'messages'.*`{next(iter(fields))}`"):
        read_turns(make_assistant_message("A") | fields)


def test_fully_masked_completion_is_dropped_and_counted():
    data = read_dataset(
        [
            {"messages": [make_user_message("Q"), make_assistant_message("A") | fields]}
            for fields in ({}, MASKED)
        ]
    )
    assert (len(data), dict(data.drop_counts)) == (1, {"every assistant turn of a completion is masked": 1})


def test_mask_on_one_side_does_not_move_the_end_of_the_prompt():
    chosen = [
        make_user_message("Q"),
        make_assistant_message("A") | {"loss": False},
        make_user_message("R"),
        make_assistant_message("good"),
    ]
    (example,) = read_dataset(
        [
            {
                "chosen": chosen,
                "rejected": [
                    make_user_message("Q"),
                    make_assistant_message("A"),
                    make_user_message("R"),
                    make_assistant_message("bad"),
                ],
            }
        ]
    )
    assert (example.prompt, example.completions) == (
        [make_user_message("Q"), make_assistant_message("A"), make_user_message("R")],
        ([make_assistant_message("good")], [make_assistant_message("bad")]),
    )


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_completions_that_differ_only_in_reasoning_are_different(tmp_path, name, suffix):
    sides = {
        side: [make_assistant_message("No.") | {name: f"{side} thought"}] for side in ("chosen", "rejected")
    }
    path = save_rows([{"prompt": [make_user_message("Q")]} | sides], tmp_path / f"pairs.{suffix}")
    assert read_canonical_rows(path) == [{"prompt": [make_user_message("Q")]} | sides]
    assert (
        len({serialize_text(completion, "assistant") for completion in read_dataset(path)[0].completions})
        == 2
    )


def test_reasoning_in_a_prompt_does_not_change_its_split_key():
    prompts = [
        [make_user_message("Q"), make_assistant_message("A") | fields, make_user_message("R")]
        for fields in ({}, {"reasoning_content": "T"})
    ]
    assert (
        len(
            {
                compute_prompt_key(example)
                for example in read_dataset([{"prompt": prompt} for prompt in prompts])
            }
        )
        == 1
    )


CALL_TEXTS = [json.dumps(make_call(port)["function"]) for port in ("Brest", "Cork")]
REASONING = {"reasoning_content": "T"}
TURNS = {
    "one text under two keys": (
        [make_assistant_message("A") | REASONING | {"reasoning": "T"}],
        [make_assistant_message("A") | REASONING],
    ),
    "reasoning without content": (
        [make_assistant_message(None) | REASONING],
        [make_assistant_message("") | REASONING],
    ),
    "blank reasoning": ([make_assistant_message("A") | {"reasoning_content": "\n"}],) * 2,
    "a reasoning part with a value": (
        [
            make_assistant_message(
                [{"type": "reasoning", "value": "T"}, {"type": "text", "value": "A", "text": None}]
            )
        ],
        [make_assistant_message("A") | REASONING],
    ),
    "nested thinking parts": (
        [make_assistant_message([{"type": "thinking", "thinking": [{"type": "text", "text": "T"}]}, "A"])],
        [make_assistant_message("A") | REASONING],
    ),
    "a call part with a value": (
        [
            make_assistant_message([{"type": "tool_call", "value": CALL_TEXTS[0]}]),
            make_result([{"type": "text", "value": "6"}]),
        ],
        [make_assistant_message("") | {"tool_calls": [make_call("Brest")]}, make_result("6")],
    ),
    "tool_use and tool_result parts": (
        [
            make_assistant_message(
                [{"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Brest"}}]
            ),
            make_user_message([{"type": "tool_result", "tool_use_id": "c1", "content": "6"}]),
        ],
        [
            make_assistant_message("") | {"tool_calls": [make_call("Brest", id="c1")]},
            make_result("6", tool_call_id="c1"),
        ],
    ),
    "tool_call and tool_response roles": (
        [
            make_assistant_message("Checking."),
            *({"role": "tool_call", "content": text} for text in CALL_TEXTS),
            {"role": "tool_response", "content": "6"},
            {"role": "tool_response", "content": {"hour": 7}},
        ],
        [
            make_assistant_message("Checking.") | {"tool_calls": [make_call("Brest"), make_call("Cork")]},
            make_result("6"),
            make_result('{"hour": 7}'),
        ],
    ),
    "videos in a message": (
        [make_user_message("R") | {"videos": ["a.mp4"]}, make_assistant_message("A") | {"videos": None}],
        [
            make_user_message([{"type": "video", "video": "a.mp4"}, {"type": "text", "text": "R"}]),
            make_assistant_message("A"),
        ],
    ),
}


@pytest.mark.parametrize(("turns", "expected"), TURNS.values(), ids=TURNS)
def test_message_format_is_normalized(turns, expected):
    assert read_turns(*turns) == expected


def test_content_parts_with_value_key_are_joined():
    assert read_canonical_rows(LAYOUT_CASES / "parts-with-value.jsonl") == [
        {"messages": [make_user_message("Name a fish."), make_assistant_message("Cod.")]}
    ]


def test_null_padding_of_an_arrow_export_is_removed():
    import pyarrow as pa

    def make_row(arguments):
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in arguments}}
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        return {
            "messages": [make_user_message("Q"), make_assistant_message("") | {"tool_calls": [call]}],
            "tools": tools,
        }

    table = [make_row({"port": "Brest", "day": None}), make_row({"city": "Cork"})]
    assert read_canonical_rows(pa.Table.from_pylist(table).to_pylist()) == table


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_conversations_are_decoded_from_json_text(tmp_path, suffix):
    lines = (LAYOUT_CASES / "conversations-as-json-text.jsonl").read_text().splitlines()
    path = save_rows(
        [json.loads(line) | {"note": "two words"} for line in lines], tmp_path / f"pairs.{suffix}"
    )
    pair = {
        "prompt": [make_user_message("Name a fish.")],
        "chosen": [make_assistant_message("Cod.")],
        "rejected": [make_assistant_message("Elm.")],
    }
    assert read_canonical_rows(path)[0] == pair | {"note": "two words"}


@pytest.mark.parametrize(
    "row",
    [
        {
            "prompt": [make_system_message("S"), make_user_message("Q")],
            "completion": [make_assistant_message("A")],
        },
        {"prompt": "Q", "completion": [make_user_message("Q"), make_assistant_message("A")]},
        {"prompt": "Q", "chosen": [make_assistant_message("A")], "rejected": [make_assistant_message("B")]},
        {"prompt": {"messages": [make_user_message("Q")], "tools": [{"name": "tide"}]}},
        {
            "response_a": [make_user_message("Q"), make_assistant_message("A")],
            "response_b": [make_user_message("Q"), make_assistant_message("B")],
        },
        {
            "messages": [make_user_message("Q"), make_assistant_message("A")],
            "rejected_response": [make_assistant_message("B")],
        },
        {"text": [make_user_message("Q"), make_assistant_message("A")]},
    ],
)
@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_json_text_reads_like_the_structure(row, serialize):
    serialized = {name: value if isinstance(value, str) else serialize(value) for name, value in row.items()}
    assert read_canonical_rows([serialized]) == read_canonical_rows([row])


@pytest.mark.parametrize(
    "row",
    [
        {
            "prompt": "Write a dialogue as JSON.",
            "completion": json.dumps([make_user_message("Hi"), make_assistant_message("Hello")]),
        },
        {"prompt": "Q", "chosen": json.dumps(make_assistant_message("A")), "rejected": "B"},
        {"prompt": "Q", "completion": '[{"role": "assistant", "content": "trunc'},
        {"prompt": "Q", "completion": '{"name": "Bo", "role": "user"}'},
        {"prompt": json.dumps([make_user_message("Hi")]) + " Is this valid?"},
    ],
)
def test_json_that_is_a_completion_stays_text(row):
    assert read_canonical_rows([row]) == [row]


def test_malformed_json_conversation_is_rejected():
    conversation = json.dumps([make_user_message("Q"), make_assistant_message("A")])
    with pytest.raises(DataError, match=r"row 1.*Write it as JSON"):
        read_dataset([{"chosen": conversation, "rejected": conversation[:-3]}])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("chat_template_kwargs", [{"enable_thinking": True}, {"enable_thinking": False}]),
        ("videos", [["a"], ["b"]]),
    ],
)
def test_context_columns_are_preserved_and_prevent_joining(name, values):
    table = [
        {"prompt": "Q", "completion": f"A{n}", "score": n, name: value} for value in values for n in (0, 1)
    ]
    assert [row[name] for row in read_canonical_rows(read_canonical_rows(table))] == values
