"""What is trained under real chat templates. The oracle is the tokenizer's `apply_chat_template`."""

import datetime
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import transformers
from tokenizers import processors

from preferent.data.reader import read_dataset
from preferent.data.records import Comparison, Example
from preferent.errors import ConfigError, DataError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.tokenized_dataset import TokenizedDataset
from preferent.text.model_source import ModelSource
from tests import tiny
from tests.text.chat_templates import (
    TEMPLATE_DIRECTORY,
    decode_tokens,
    encode_text,
    list_learned_turns,
    make_call,
    make_renderer,
    make_source,
    make_tokenizer,
    make_tool,
    read_template,
)
from tests.tiny import make_assistant_message, make_user_message

CASE_DIRECTORY = Path(__file__).parent / "cases"
PROMPT = [make_user_message("Is 91 prime?")]


def read_case(name):
    return read_dataset(CASE_DIRECTORY / name)[0]


def apply_template(renderer, messages, **options):
    return renderer.tokenizer.apply_chat_template(messages, tokenize=False, **options)


def render_completion(renderer, message, prompt=PROMPT, truncated=False):
    """The text that follows the generation prompt in training."""
    ((context, completion),) = list_learned_turns(
        renderer, Example(prompt, ([message],), truncated=(truncated,))
    )
    expected_context = apply_template(renderer, prompt, add_generation_prompt=True)
    assert (context + completion).startswith(expected_context)
    return (context + completion).removeprefix(expected_context)


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("qwen2_5", make_assistant_message("No, it "), "No, it "),
        ("llama3_2", make_assistant_message("No, it "), "No, it "),
        ("qwen3", make_assistant_message("<think>\n91 is"), "<think>\n91 is"),
        ("qwen3_5_think", make_assistant_message("91 is"), "91 is"),
        ("qwen3_5_think", make_assistant_message("") | {"reasoning_content": "91 is"}, "91 is"),
        ("qwen3_5_think", make_assistant_message("7 * 13\n</think>\n\nNo, it"), "7 * 13\n</think>\n\nNo, it"),
        ("gptoss", make_assistant_message("") | {"thinking": "91 is"}, "<|channel|>analysis<|message|>91 is"),
    ],
)
def test_truncated_completion_has_no_terminator(name, message, expected):
    assert render_completion(make_renderer(name), message, truncated=True) == expected


def test_truncation_flag_applies_to_its_completion():
    renderer = make_renderer("qwen2_5")
    example = Example("Q", ("lost", "won"), (Comparison(1, 0),), truncated=(False, True))
    ((sequence,),) = [
        row.tree for row in TokenizedDataset([example], renderer, None, best_only=True).get_rows([0])
    ]
    assert decode_tokens(renderer, sequence.ids[sequence.scored]) == "won"
    bare_renderer = make_renderer("qwen2_5", chat_template="none")
    assert [turn[1] for turn in list_learned_turns(bare_renderer, example)] == ["lost<|eos|>", "won"]


def test_reward_model_scores_truncated_completions_as_in_training():
    tokenizer = make_tokenizer("qwen2_5")
    example = Example("Q", ("full", "half"), (Comparison(0, 1),), truncated=(False, True))
    renderer = ChatRenderer(make_source(tokenizer, is_classifier=True))
    assert renderer.render_text(example, 1) == apply_template(
        renderer, [make_user_message("Q"), make_assistant_message("half")]
    )
    loss_texts = [
        decode_tokens(renderer, sequence.ids[sequence.scored])
        for sequence in TokenizedDataset([example], renderer, None, True)[0].tree
    ]
    assert loss_texts == ["full<|im_end|>\n", "half"]
    assert ChatRenderer(make_source(tokenizer, is_classifier=True)).render_text(example, 1).endswith("half")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\n91 is 7 times 13.\n</think>\n\nNo.<|im_end|>"),
        ("deepseek_r1_distill", "91 is 7 times 13.\n</think>\n\nNo.<|eos|>"),
        ("smollm3", "<think>\n91 is 7 times 13.\n</think>\nNo.<|im_end|>"),
        ("gemma4", "<|channel>thought\n91 is 7 times 13.\n<channel|>No.<turn|>"),
        ("llama3", "<think>\n91 is 7 times 13.\n</think>\n\nNo.<|eot_id|>"),
    ],
)
def test_loss_mask_covers_reasoning(name, expected):
    expected = expected.replace("<|eos|>", "<\uff5cend\u2581of\u2581sentence\uff5c>")
    assert (
        render_completion(make_renderer(name), read_case("reasoning-key.jsonl").completions[0][-1])
        == expected
    )


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "qwen3_5_think", "deepseek_r1_distill", "glm4_7"])
def test_inline_reasoning_equals_reasoning_field(name, special_tags):
    renderer = make_renderer(name, special_tags)
    messages = [
        make_assistant_message("<think>\nHm.\n</think>\n\nNo."),
        make_assistant_message("No.") | {"reasoning_content": "Hm."},
    ]
    inline, field = renderer.build_trees([Example(PROMPT, ([message],)) for message in messages])
    assert inline[0].ids.tolist() == field[0].ids.tolist()


def test_content_after_second_closing_tag_is_preserved():
    message = make_assistant_message("Write </think> to stop.") | {"reasoning_content": "Hm."}
    assert "Hm.\n</think>\n\nWrite </think> to stop." in render_completion(
        make_renderer("deepseek_r1_distill"), message
    )


def test_template_kwargs_column_overrides_option():
    example = read_case("template-kwargs.jsonl")
    renderer = make_renderer("gptoss", template_kwargs={"reasoning_effort": "high"})
    messages = [*example.prompt, *example.completions[0]]
    as_json = replace(
        example, extra_columns={"chat_template_kwargs": '{"reasoning_effort": "low", "other": null}'}
    )
    for row, effort in ((example, "low"), (as_json, "low"), (replace(example, extra_columns={}), "high")):
        assert renderer.render_text(row, 0) == apply_template(renderer, messages, reasoning_effort=effort)


@pytest.mark.parametrize(
    ("value", "cause"),
    [("{", "not valid JSON"), ([1], "JSON object"), ({"chat_template": "x"}, "not a template option")],
)
def test_invalid_template_kwargs_column_is_rejected(value, cause):
    with pytest.raises(DataError, match=f"line 3.*{cause}"):
        make_renderer("qwen3").encode_prompts(
            [Example("Q", extra_columns={"chat_template_kwargs": value}, location="line 3")]
        )


def test_misspelled_template_kwarg_is_rejected():
    with pytest.raises(ConfigError, match="Did you mean `enable_thinking`"):
        make_renderer("qwen3", template_kwargs={"enable_thinkng": False})


def test_template_options_are_saved_with_tokenizer(tmp_path):
    options = {"template_kwargs": {"enable_thinking": False}, "system_prompt": "Be brief."}
    renderer = make_renderer("qwen3", **options)
    renderer.tokenizer.save_pretrained(tmp_path)
    system = {"role": "system", "content": "Be brief."}
    row_system = {"role": "system", "content": "Be long."}
    for changes, prompt, expected_messages in (
        ({}, PROMPT, [system, *PROMPT]),
        ({}, [row_system, *PROMPT], [row_system, *PROMPT]),
        ({"system_prompt": ""}, PROMPT, PROMPT),
    ):
        reloaded_renderer = ChatRenderer(
            make_source(transformers.AutoTokenizer.from_pretrained(tmp_path)), **changes
        )
        expected = apply_template(
            reloaded_renderer, expected_messages, add_generation_prompt=True, enable_thinking=False
        )
        assert reloaded_renderer.render_text(Example(prompt)) == expected
        assert (reloaded_renderer.fingerprint == renderer.fingerprint) == (not changes)


def test_tool_calls_are_rendered_where_only_system_prompt_describes_them():
    ((_, completion),) = list_learned_turns(make_renderer("smollm3"), read_case("dropped-tool-call.jsonl"))
    calls = [json.dumps({"name": "tide", "arguments": {"port": port}}) for port in ("Brest", "Cork")]
    assert completion == "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) + "<|im_end|>"


def test_dropped_parallel_tool_call_is_rejected():
    with pytest.raises(DataError, match=r"line 1.*leaves its tool calls out \(message 2"):
        make_renderer("gptoss").build_trees([read_case("dropped-tool-call.jsonl")])


def test_dropped_prompt_fields_are_rejected():
    call = make_assistant_message("") | {"tool_calls": [make_call("tide", {"port": "Cork"})]}
    result = {"role": "tool", "content": "Low."}
    late_system = {"role": "system", "content": "Be brief."}
    for name, example, cause in (
        ("llama3", Example([*PROMPT, call, result]), "tool calls"),
        ("llama3", Example(PROMPT, tools=[make_tool("tide")]), "tool definitions"),
        (
            "gptoss",
            Example([*PROMPT, make_assistant_message("No."), late_system, *PROMPT]),
            "system message",
        ),
    ):
        renderer = make_renderer(name)
        completed_example = replace(example, completions=([make_assistant_message("No.")],))
        for render in (
            renderer.encode_prompts,
            renderer.build_trees,
            partial(renderer.build_trees, single_sequence=True),
        ):
            with pytest.raises(DataError, match=f"leaves its {cause} out"):
                render([completed_example])


def test_system_prompt_is_in_training_and_sampling_context():
    renderer, example = make_renderer("mistral_7b_v0_3"), read_case("dropped-system-prompt.jsonl")
    *prompt, completion = [*example.prompt, *example.completions[0]]
    assert render_completion(renderer, completion, prompt) == " Buongiorno.<|eos|>"
    for single_sequence in (False, True):
        ((sequence,),) = renderer.build_trees([example], single_sequence)
        assert (
            decode_tokens(renderer, sequence.ids)
            == "<|bos|>[INST] Answer in Italian.\n\nGood morning.[/INST] Buongiorno.<|eos|>"
        )


def test_masked_turn_is_context_without_loss():
    ((context, completion),) = list_learned_turns(make_renderer("qwen2_5"), read_case("masked-turn.jsonl"))
    assert "Sixteen." in context
    assert completion == "Seventeen.<|im_end|>"


def test_custom_special_tokens_keep_their_ids():
    tokenizer = make_tokenizer("qwen2_5")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<plan>", "</plan>", "<|image_pad|>"]})
    renderer, example = ChatRenderer(make_source(tokenizer)), read_case("custom-special-tokens.jsonl")
    ((sequence,),) = renderer.build_trees([example])
    assert (
        sequence.ids.tolist()
        == tokenizer.apply_chat_template([*example.prompt, *example.completions[0]])["input_ids"]
    )

    text = "<|im_start|><|bos|><plan><|eos|><|pad|><|image_pad|></plan>"
    ((sequence,),) = renderer.build_trees([Example("Q", (text,))])
    loss_ids = sequence.ids[sequence.scored]
    special_ids = [token_id for token_id in loss_ids.tolist() if token_id in tokenizer.added_tokens_decoder]
    assert tokenizer.convert_ids_to_tokens(special_ids) == ["<plan>", "</plan>", "<|im_end|>"]
    assert decode_tokens(renderer, loss_ids) == text + "<|im_end|>"


def test_prerendered_text_is_rejected_or_tokenized():
    document = read_case("already-rendered.jsonl")
    text = document.completions[0]
    prompt, header, completion = text.partition("assistant\n")
    for example in (document, Example(prompt + header, (completion,))):
        with pytest.raises(DataError, match="--chat-template none"):
            make_renderer("qwen3").build_trees([example])
        renderer = make_renderer("qwen3", chat_template="none")
        ((sequence,),) = renderer.build_trees([example])
        assert sequence.ids.tolist() == encode_text(renderer, text).tolist()
        assert decode_tokens(renderer, sequence.ids[sequence.scored]).endswith("Cod.<|im_end|>")
    assert renderer.encode_prompts([example])[0].tolist() == encode_text(renderer, prompt + header).tolist()


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "llama3_2", "gptoss", "deepseek_r1_distill", "gemma3"]
)
@pytest.mark.parametrize("trailing_space", ["", " "])
def test_prefill_is_continued(name, trailing_space):
    renderer = make_renderer(name)
    user_message, prefill = read_case("prefill.jsonl").prompt
    prompt = [user_message, make_assistant_message(prefill["content"] + trailing_space)]
    expected_prompt = apply_template(renderer, prompt, continue_final_message=True)
    assert renderer.render_text(Example(prompt)) == expected_prompt

    continuation = "add." if expected_prompt.endswith(" ") else " add."
    ((context, completion),) = list_learned_turns(
        renderer, Example(prompt, ([make_assistant_message(continuation)],))
    )
    assert (
        context + completion
        == apply_template(renderer, [user_message, make_assistant_message("Step one: add.")]).rstrip()
    )
    assert context.rstrip() == expected_prompt.rstrip()


def test_prefilled_reasoning_is_continued():
    renderer = make_renderer("qwen3")
    prompt = [*PROMPT, make_assistant_message("<think>\nLet me")]
    (prompt_ids,) = renderer.encode_prompts([Example(prompt)])
    completion = " see.\n</think>\n\nNo.<|im_end|>"
    message = renderer.parse_completion(prompt_ids, encode_text(renderer, completion), False).message
    assert message == make_assistant_message("No.") | {"reasoning_content": " see."}
    assert list_learned_turns(renderer, Example(prompt, ([message],))) == [
        (decode_tokens(renderer, prompt_ids), completion)
    ]


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("qwen3", {"<|im_start|>", "<|im_end|>"}),
        ("gemma", {"<start_of_turn>", "<end_of_turn>"}),
        ("mistral_v3", {"[INST]", "[/INST]"}),
    ],
)
def test_missing_template_markers_become_tokens(name, markers):
    path = str(TEMPLATE_DIRECTORY / f"{name}.jinja")
    renderer = ChatRenderer(make_source(tiny.build_tokenizer(bos_token="<|bos|>")), path)
    assert set(renderer.tokenizer.convert_ids_to_tokens(renderer.added_token_ids)) == markers
    ((sequence,),) = renderer.build_trees([Example(PROMPT, ([make_assistant_message("No.")],))])
    assert (
        sequence.ids.tolist()
        == renderer.tokenizer.apply_chat_template([*PROMPT, make_assistant_message("No.")])["input_ids"]
    )
    assert sequence.ids[sequence.scored][-1] in renderer.stop_ids
    # Neither a version-1 checkpoint nor a model that has learned the markers as text gets new tokens.
    assert not ChatRenderer(
        make_source(tiny.build_tokenizer(bos_token="<|bos|>")), path, format_version=1
    ).added_token_ids
    assert not ChatRenderer(
        make_source(tiny.build_tokenizer(read_template(name), bos_token="<|bos|>")), path
    ).added_token_ids


@pytest.mark.parametrize(
    ("name", "date_format"), [("llama3_2", "%d %b %Y"), ("gptoss", "%Y-%m-%d"), ("smollm3", "%d %B %Y")]
)
def test_template_renders_fixed_date(name, date_format):
    date, today = datetime.date(2024, 2, 9), datetime.date.today()
    renderer = make_renderer(name, date=date)
    expected = apply_template(renderer, PROMPT, add_generation_prompt=True)
    assert today.strftime(date_format) in expected
    assert renderer.render_text(Example(PROMPT)) == expected.replace(
        today.strftime(date_format), date.strftime(date_format)
    )
    assert renderer.tokenizer.chat_template == read_template(name)
    assert renderer.fingerprint == make_renderer(name).fingerprint


def test_fingerprint_covers_template_and_options(tmp_path):
    path = tmp_path / "edited.jinja"
    path.write_text(read_template("qwen3") + " ")
    variants = [
        {},
        {"chat_template": str(path)},
        {"chat_template": "none"},
        {"system_prompt": "Be brief."},
        {"template_kwargs": {"enable_thinking": False}},
    ]
    assert len({make_renderer("qwen3", **options).fingerprint for options in variants}) == len(variants)


def test_video_and_audio_are_rejected():
    renderer = make_renderer("qwen2_5")
    examples = [
        Example("Q", ("A",), extra_columns={"Video": {"path": "a.mp4"}}),
        Example("Q", ("A",), extra_columns={"audio_path": "a.wav"}),
        Example([make_user_message("Q") | {"audios": ["a.wav"]}], ([make_assistant_message("A")],)),
        Example([make_user_message([{"type": "video", "path": "a.mp4"}])], ([make_assistant_message("A")],)),
    ]
    for example in examples:
        for render in (renderer.build_trees, renderer.encode_prompts):
            with pytest.raises(DataError, match=r"read no video or audio|read only text and images"):
                render([example])
    assert renderer.build_trees(
        [Example("Q", ("A",), extra_columns={"images": [], "video": None, "image_count": 2})]
    )[0]


def save_encoder_classifier(directory, pair_template, **config):
    tiny.save_model(directory, "bert", classes=["reward"], **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    special_tokens = [("<|bos|>", 1), ("<|eos|>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A <|eos|>", pair=pair_template, special_tokens=special_tokens
    )
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids", "token_type_ids"]
    tokenizer.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    "pair_template", ["<|bos|> $A <|eos|> $B:1 <|eos|>:1", "<|bos|> $A <|eos|> <|eos|> $B <|eos|>"]
)
def test_encoder_classifier_reads_text_pairs(tmp_path, pair_template):
    renderer = ChatRenderer(ModelSource(save_encoder_classifier(tmp_path, pair_template)))
    for example, texts in (
        (Example("red cat", ("blue dog",)), ("red cat", "blue dog")),
        (
            Example([make_user_message("red cat")], ([make_assistant_message("blue dog")],)),
            ("red cat", "blue dog"),
        ),
        (Example("", ("blue dog",)), ("blue dog",)),
    ):
        ((sequence,),) = renderer.build_trees([example], single_sequence=True)
        expected = renderer.tokenizer(*texts)
        assert sequence.ids.tolist() == expected["input_ids"]
        assert renderer.get_token_type_ids(sequence.ids).tolist() == expected["token_type_ids"]


def test_version_1_encoder_reward_model_reads_concatenated_text(tmp_path):
    renderer = ChatRenderer(
        ModelSource(save_encoder_classifier(tmp_path, "<|bos|> $A <|eos|> $B <|eos|>", mean_score=0.5))
    )
    ((sequence,),) = renderer.build_trees([Example("red", (" cat",))], single_sequence=True)
    assert sequence.ids.tolist() == renderer.tokenizer("red cat")["input_ids"]
    assert renderer.get_token_type_ids(sequence.ids) is None


def test_reasoning_that_is_not_text_is_rejected():
    example = Example(
        PROMPT, ([make_assistant_message("No.") | {"reasoning_content": ["Hm."]}],), location="line 2"
    )
    with pytest.raises(DataError, match=r"line 2.*reasoning is a list"):
        make_renderer("qwen3").build_trees([example])
