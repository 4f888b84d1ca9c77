"""Episodes under real chat templates, with `apply_chat_template` as the oracle."""

import random

import pytest
import transformers

from preferent.data.records import Example
from preferent.errors import DataError, ModelError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.template import MALFORMED_CALL_NAME
from preferent.text.data.tool_results import ToolResultEncoder
from tests import tiny
from tests.scripted_episodes import TOOL_TEMPLATE_NAMES, save_qwen_model
from tests.text.chat_templates import (
    decode_tokens,
    encode_text,
    list_learned_turns,
    make_call,
    make_renderer,
    make_source,
    make_tool,
)
from tests.text.data.test_template_conformance import apply_template
from tests.tiny import make_assistant_message, make_user_message

PROMPT = [make_user_message("question0x")]
EXAMPLE = Example(PROMPT, tools=[make_tool("get_tide")])
ARGUMENTS = {"city": "Cork", "days": 3, "options": {"metric": True}}
CALL_MESSAGE = make_assistant_message("") | {"tool_calls": [make_call("get_tide", ARGUMENTS, "call00000")]}
RESULT = {"role": "tool", "name": "get_tide", "tool_call_id": "call00000", "content": "result1x"}


@pytest.fixture(scope="module")
def qwen_renderer(tmp_path_factory):
    directory = save_qwen_model(tmp_path_factory.mktemp("qwen"))
    return ChatRenderer(make_source(transformers.AutoTokenizer.from_pretrained(directory)))


@pytest.mark.parametrize("name", [*TOOL_TEMPLATE_NAMES, "smollm2", "gemma", "mistral", "phi3", "smolvlm"])
def test_call_and_result_tokens_match_the_template(name):
    renderer = make_renderer(name, special_tags=random.Random(name).random() < 0.5, chat_template="tools")
    encoder = ToolResultEncoder(renderer)
    ((context, turn),) = list_learned_turns(renderer, Example(PROMPT, ([CALL_MESSAGE],), tools=EXAMPLE.tools))
    (prompt_ids,) = renderer.encode_prompts([EXAMPLE])
    turn = (context + turn).removeprefix(decode_tokens(renderer, prompt_ids))
    if name.startswith("glm"):  # Its generation config makes the start of a result a stop token.
        turn = turn.replace("<|eos|>", "<|observation|>")
    turn_ids = encode_text(renderer, turn)
    parsed = renderer.parse_completion(prompt_ids, turn_ids, False)
    assert [call["function"] for call in parsed.message["tool_calls"]] == [
        CALL_MESSAGE["tool_calls"][0]["function"]
    ]

    result_ids = encoder.encode_results(EXAMPLE, [RESULT], turn_ids[-1])
    actual = turn + decode_tokens(renderer, result_ids)
    expected = apply_template(renderer.tokenizer, [*PROMPT, CALL_MESSAGE, RESULT], EXAMPLE.tools, True)
    if name.startswith("smollm3"):  # It expects calls in the content.
        expected = apply_template(
            renderer.tokenizer, [*PROMPT, make_assistant_message(parsed.text), RESULT], None, True
        )
    assert "result1x" in actual
    assert (
        actual.replace("<|eos|><|im_end|>", "<|im_end|>").partition("Cork")[2]
        == expected.partition("Cork")[2]
    )

    # A call that breaks off is an error, whose report the template can render. An answer is not.
    broken_ids = encode_text(renderer, turn.partition("Cork")[0])
    broken = renderer.parse_completion(prompt_ids, broken_ids, False)
    assert "tool_calls" not in broken.message
    assert renderer.parser.has_call_opening(broken.text)
    report = {"role": "tool", "name": MALFORMED_CALL_NAME, "content": "error2x"}
    assert "error2x" in decode_tokens(renderer, encoder.encode_results(EXAMPLE, [report], turn_ids[-1]))
    episode = [broken.message, report, make_assistant_message('{"name": "Cork"}')]
    *_, (context, answer) = list_learned_turns(renderer, Example(PROMPT, (episode,), tools=EXAMPLE.tools))
    assert "error2x" in context
    parsed = renderer.parse_completion(encode_text(renderer, context), encode_text(renderer, answer), False)
    assert not renderer.parser.has_call_opening(parsed.text)


def test_result_yields_no_added_token(qwen_renderer):
    encoder, tokenizer = ToolResultEncoder(qwen_renderer), qwen_renderer.tokenizer
    added_tokens = tokenizer.get_added_vocab()
    stop_id, rng = added_tokens["<|im_end|>"], random.Random(0)

    def list_added_ids(content):
        ids = encoder.encode_results(EXAMPLE, [RESULT | {"content": content}], stop_id)
        assert content in decode_tokens(qwen_renderer, ids)
        return [token_id for token_id in ids.tolist() if token_id in added_tokens.values()]

    expected = list_added_ids("red")
    assert added_tokens["</tool_response>"] in expected
    for _ in range(30):
        assert (
            list_added_ids("".join(rng.choices([*added_tokens, "\n", "é", "{{ 1 }}", "<|"], k=6))) == expected
        )


@pytest.mark.parametrize("max_tokens", [1, 7, 64])
@pytest.mark.parametrize("filler", ["x", " sleeps", "é", "<|im_end|>"])
def test_long_result_keeps_both_ends(qwen_renderer, filler, max_tokens):
    encoder = ToolResultEncoder(qwen_renderer)
    assert encoder.truncate_text(" sleeps" * max_tokens, max_tokens) == " sleeps" * max_tokens
    for text in (f"A{filler * count}Z" for count in (max_tokens, 10**6)):
        head, note, tail = encoder.truncate_text(text, max_tokens).split("\n")
        assert text.startswith(head)
        assert text.endswith(tail)
        assert note == f"[{len(text) - len(head + tail)} characters omitted]"
        assert max_tokens // 2 <= len(head + tail)
        assert len(encode_text(qwen_renderer, head + tail)) <= max_tokens


def test_template_without_tools_is_rejected_with_the_fix():
    renderer = make_renderer("smollm2")
    with pytest.raises(ModelError, match="--chat-template tools"):
        ToolResultEncoder(renderer)
    with pytest.raises(DataError, match="--chat-template tools"):
        renderer.encode_prompts([EXAMPLE])


def test_added_tool_support_changes_no_other_conversation_and_is_saved(tmp_path):
    original, extended = make_renderer("smollm2"), make_renderer("smollm2", chat_template="tools")
    messages = [*PROMPT, make_assistant_message("answer1x"), *PROMPT]
    assert apply_template(extended.tokenizer, messages) == apply_template(original.tokenizer, messages)
    extended.tokenizer.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    parallel_calls = CALL_MESSAGE | {
        "content": "Both.",
        "tool_calls": [make_call("f", {}), make_call("g", {"x": 1})],
    }
    assert apply_template(tokenizer, [*PROMPT, parallel_calls, RESULT, RESULT]).endswith(
        'assistant\nBoth.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\n'
        '<tool_call>\n{"name": "g", "arguments": {"x": 1}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
        "<tool_response>\nresult1x\n</tool_response>\n<tool_response>\nresult1x\n</tool_response><|im_end|>\n"
    )
    source = tokenizer.chat_template
    assert ChatRenderer(make_source(tokenizer), "tools").tokenizer.chat_template == source


def test_model_without_template_gets_tool_support():
    renderer = ChatRenderer(make_source(tiny.build_tokenizer(None)), "tools")
    result_ids = ToolResultEncoder(renderer).encode_results(
        EXAMPLE, [RESULT], renderer.tokenizer.eos_token_id
    )
    assert (
        decode_tokens(renderer, result_ids)
        == "\n\nUser: <tool_response>\nresult1x\n</tool_response>\n\nAssistant:"
    )
