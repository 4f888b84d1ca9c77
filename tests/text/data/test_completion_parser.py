"""Completions as the models write them. The expected messages are written out, not derived."""

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from preferent.data.records import Example
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.tool_calls import ToolCallParser
from tests.text.chat_templates import (
    decode_tokens,
    encode_text,
    list_learned_turns,
    make_call,
    make_renderer,
    make_source,
    make_tokenizer,
)
from tests.tiny import make_assistant_message, make_user_message

PROMPT = [make_user_message("Hi.")]
REASONING_MESSAGE = make_assistant_message("Hello!") | {"reasoning_content": "User greets."}
CALL_MESSAGE = make_assistant_message("") | {"tool_calls": [make_call("tide", {"port": "Cork", "days": 2})]}
ARGUMENTS = '{"port": "Cork", "days": 2}'
HARMONY_ANALYSIS = "<|channel|>analysis<|message|>User greets.<|end|><|start|>assistant"


def convert_to_deepseek_markers(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


COMPLETIONS = [
    ("qwen3", "<think>\nUser greets.\n</think>\n\nHello!<|im_end|>", REASONING_MESSAGE),
    (
        "qwen2_5",
        f'<tool_call>\n{{"name": "tide", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>',
        CALL_MESSAGE,
    ),
    ("qwen3_5_think", "User greets.\n</think>\n\nHello!<|im_end|>", REASONING_MESSAGE),
    (
        "qwen3_5_nothink",
        "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>",
        CALL_MESSAGE,
    ),
    ("llama3_1", f'{{"name": "tide", "parameters": {ARGUMENTS}}}<|eot_id|>', CALL_MESSAGE),
    ("gemma3", "Hello!<end_of_turn>", make_assistant_message("Hello!")),
    ("gemma4", "<|channel>thought\nUser greets.\n<channel|>Hello!<turn|>", REASONING_MESSAGE),
    ("gemma4", '<|tool_call>call:tide{days:2,port:<|"|>Cork<|"|>}<tool_call|><|tool_response>', CALL_MESSAGE),
    ("gptoss", HARMONY_ANALYSIS + "<|channel|>final<|message|>Hello!<|return|>", REASONING_MESSAGE),
    ("gptoss", f" to=functions.tide<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>", CALL_MESSAGE),
    ("mistral_large_4", "[THINK]User greets.[/THINK]Hello!<|eos|>", REASONING_MESSAGE),
    ("mistral_large_4", f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}<|eos|>", CALL_MESSAGE),
    (
        "deepseek_r1_distill",
        convert_to_deepseek_markers("User greets.\n</think>\n\nHello!<|end_of_sentence|>"),
        REASONING_MESSAGE,
    ),
    (
        "deepseekv3_v4",
        convert_to_deepseek_markers(
            f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>tide\n```json\n{ARGUMENTS}\n```"
            "<|tool_call_end|><|tool_calls_end|><|end_of_sentence|>"
        ),
        CALL_MESSAGE,
    ),
    ("smollm3", "<think>\nUser greets.\n</think>\nHello!<|im_end|>", REASONING_MESSAGE),
    (
        "smollm3",
        f'<tool_call>\n{{"name": "tide", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>',
        CALL_MESSAGE,
    ),
]


def parse_completion(renderer, completion, truncated=False, prompt=PROMPT, **options):
    (prompt_ids,) = renderer.encode_prompts([Example(prompt)])
    ids = encode_text(renderer, completion) if isinstance(completion, str) else completion
    return renderer.parse_completion(prompt_ids, ids, truncated, **options)


def render_completion(renderer, message, truncated=False):
    ((context, completion),) = list_learned_turns(
        renderer, Example(PROMPT, ([message],), truncated=(truncated,))
    )
    return (context + completion).removeprefix(renderer.render_text(Example(PROMPT)))


def add_response_schema(tokenizer):
    """trl has no schema for some templates, whose tokenizers then stay without one."""
    from trl.chat_template_utils import add_response_schema

    try:
        add_response_schema(tokenizer)
    except ValueError as error:
        if "Unrecognized chat template" not in str(error):
            raise


@pytest.mark.parametrize("has_schema", [False, True])
@pytest.mark.parametrize(
    ("name", "completion", "expected"), COMPLETIONS, ids=[case[0] for case in COMPLETIONS]
)
def test_completion_parses_and_renders_back(name, completion, expected, has_schema):
    tokenizer = make_tokenizer(name, special_tags=not has_schema)
    if has_schema:
        add_response_schema(tokenizer)
    renderer = ChatRenderer(make_source(tokenizer))
    assert encode_text(renderer, completion)[-1] in renderer.stop_ids
    assert parse_completion(renderer, completion).message == expected
    assert render_completion(renderer, expected) == completion


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gemma4", "gptoss", "deepseek_r1_distill", "smollm3"]
)
def test_reasoning_never_becomes_content_at_any_truncation(name):
    renderer = make_renderer(name, special_tags=True)
    completion = render_completion(renderer, REASONING_MESSAGE)
    ids = encode_text(renderer, completion)
    for length in range(1, len(ids)):
        message = parse_completion(renderer, ids[:length], truncated=True).message
        assert "Hello!".startswith(message["content"])
        assert "User greets.".startswith(message.get("reasoning_content", "").rstrip("\n"))
        if message["content"] or message.get("reasoning_content", "").strip():
            rendered = render_completion(renderer, message, truncated=True)
            assert decode_tokens(renderer, ids[:length]).startswith(rendered)


def test_truncated_content_after_empty_reasoning_stays_content():
    renderer = make_renderer("qwen3_5_think")
    message = parse_completion(renderer, "\n</think>\n\nHel", truncated=True).message
    assert render_completion(renderer, message, truncated=True) == "\n</think>\n\nHel"


@pytest.mark.parametrize(
    ("name", "completion", "expected"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nHi!<|im_end|>", "<think>\nHm.\n</think>\n\nHi!"),
        ("qwen3_5_think", "Hm.\n</think>\n\nHi!<|im_end|>", "<think>\nHm.\n</think>\n\nHi!"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Hi!<turn|>", "<|channel>thought\nHm.\n<channel|>Hi!"),
        ("gptoss", "<|channel|>final<|message|>Hi!<|return|>", "Hi!"),
        ("qwen2_5", " Hi<|im_start|><|pad|>!\n<|im_end|>", " Hi!\n"),
    ],
)
def test_text_keeps_reasoning_delimiters(name, completion, expected):
    assert parse_completion(make_renderer(name, special_tags=True), completion).text == expected


def test_call_syntax_that_differs_from_template_is_parsed():
    harmony = f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
    assert parse_completion(make_renderer("gptoss"), HARMONY_ANALYSIS + harmony).message == CALL_MESSAGE | {
        "reasoning_content": "User greets."
    }
    renderer = make_renderer("mistral_7b_v0_3")
    message = parse_completion(
        renderer, f'[TOOL_CALLS] [{{"name": "tide", "arguments": {ARGUMENTS}}}]<|eos|>'
    ).message
    assert message["tool_calls"][0]["function"] == CALL_MESSAGE["tool_calls"][0]["function"]
    assert ARGUMENTS in render_completion(renderer, message)


@pytest.mark.parametrize(
    "call",
    [
        "tide(port=str(1))",
        "tide('Cork')",
        "tide(**{'a': 1})",
        "tide()(a=1)",
        "tide(a={1})",
        "import os",
        "1",
        "tide(a=",
    ],
)
def test_python_call_needs_literal_keyword_arguments(call):
    completion = f"<|tool_call_start|>[{call}]<|tool_call_end|><|im_end|>"
    assert "tool_calls" not in parse_completion(make_renderer("lfm2_2_5"), completion).message


def test_response_schema_covers_unknown_call_syntax(monkeypatch):
    monkeypatch.setattr(ToolCallParser, "derive", lambda *_: None)
    tokenizer = make_tokenizer("lfm2_2_5")
    add_response_schema(tokenizer)
    completion = "<|tool_call_start|>[tide(port='Cork', days=2)]<|tool_call_end|><|im_end|>"
    assert parse_completion(ChatRenderer(make_source(tokenizer)), completion).message == CALL_MESSAGE


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "tide", "arguments": {"port": }}\n</tool_call>'),
        ("qwen2_5", "Close it with </think>, please."),
        ("llama3_1", f'Send {{"name": "tide", "parameters": {ARGUMENTS}}}'),
    ],
)
def test_malformed_markup_stays_content(name, content):
    assert parse_completion(make_renderer(name), content + "<|eos|>").message == make_assistant_message(
        content
    )


def test_spelled_out_delimiter_stays_text():
    renderer = make_renderer("gptoss")
    fragments = [
        "<|channel|>analysis<|message|>a<|en",
        "d|>b<|end|><|start|>assistant<|channel|>final<|message|>c",
    ]
    ids = np.concatenate([encode_text(renderer, fragment) for fragment in fragments])
    assert parse_completion(renderer, ids).message == make_assistant_message("c") | {
        "reasoning_content": "a<|end|>b"
    }


def test_tag_in_user_message_opens_no_reasoning():
    assert parse_completion(
        make_renderer("qwen3"), "Hi!", prompt=[make_user_message("<think>")]
    ).message == make_assistant_message("Hi!")


def test_custom_special_tokens_and_stop_strings():
    tokenizer = make_tokenizer("qwen3_5_think")
    tokenizer.add_tokens(["<plan>"], special_tokens=True)
    parsed = parse_completion(ChatRenderer(make_source(tokenizer)), "Hm.</think><plan>a\nb", stop=["\n"])
    assert parsed == (
        "<think>\nHm.</think><plan>a",
        make_assistant_message("<plan>a") | {"reasoning_content": "Hm."},
    )


def test_continuation_keeps_sentencepiece_leading_space():
    backend = Tokenizer(
        models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "\u2581red": 3, "\u2581cat": 4}, "<unk>")
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    assert parse_completion(ChatRenderer(make_source(tokenizer)), np.array([4, 2]), prompt="red") == (
        " cat",
        make_assistant_message(" cat"),
    )


@pytest.mark.parametrize(
    ("name", "reasoning", "expected"),
    [
        ("llama3", "", ""),
        ("qwen3_5_think", "", "\n</think>\n\n"),
        ("qwen3_5_think", "Hm.", "Hm.\n</think>\n\n"),
        ("gptoss", "User greets.", HARMONY_ANALYSIS + "<|channel|>final<|message|>"),
    ],
)
def test_answer_context_ends_where_content_begins(name, reasoning, expected):
    renderer, example = make_renderer(name), Example(PROMPT)
    assert (
        renderer.render_answer_context(example, reasoning)
        == renderer.render_escaped_prompt(example) + expected
    )
