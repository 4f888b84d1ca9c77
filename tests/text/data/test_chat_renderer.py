import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preferent.data.reader import read_dataset
from preferent.data.records import Comparison, Example
from preferent.errors import DataError
from preferent.text.data import tokenized_dataset
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from tests import tiny
from tests.tiny import CHATML, make_assistant_message, make_user_message

PREFILLS_THINK_TAG = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
DROPS_ALL_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
DROPS_EARLIER_REASONING = CHATML.replace(
    "m.content", "m.content if loop.last else m.content.split('</think>')[-1]"
)
APPENDS_EOS = CHATML.replace("{% endif", "{% else %}<|eos|>{% endif")
HAS_NO_TERMINATOR = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def build_renderer(tmp_path):
    def build(template=CHATML, chat_template="auto", **options):
        return ChatRenderer(
            ModelSource(tiny.save_model(tmp_path, tokenizer=tiny.build_tokenizer(template, **options))),
            chat_template,
        )

    return build


@pytest.fixture(scope="module")
def renderer(model_of):
    return ChatRenderer(ModelSource(model_of("llama")))


def decode_loss_tokens(renderer, prompt, *completions):
    (tree,) = renderer.build_trees([Example(prompt, completions)])
    return [renderer.tokenizer.decode(sequence.ids[sequence.scored]) for sequence in tree]


@pytest.mark.parametrize("template", [CHATML, APPENDS_EOS])
def test_completion_has_one_terminator(build_renderer, template):
    assert decode_loss_tokens(
        build_renderer(template), [make_user_message("red")], [make_assistant_message("cat")]
    ) == ["cat<|end|>"]


def test_template_without_terminator_gets_eos(build_renderer):
    assert decode_loss_tokens(
        build_renderer(HAS_NO_TERMINATOR), [make_user_message("red")], [make_assistant_message("cat")]
    ) == [" cat\n<|eos|>"]


@pytest.mark.parametrize(
    ("template", "wrap"), [("<|bos|>" + CHATML, "<|bos|> $A"), (CHATML, None), (CHATML, "<|bos|> $A")]
)
def test_token_ids_match_apply_chat_template(build_renderer, template, wrap):
    renderer = build_renderer(template, wrap=wrap)
    ((sequence,),) = renderer.build_trees(
        [Example([make_user_message("red")], ([make_assistant_message("cat")],))]
    )
    assert (
        sequence.ids.tolist()
        == renderer.tokenizer.apply_chat_template([make_user_message("red"), make_assistant_message("cat")])[
            "input_ids"
        ]
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    *[
        st.lists(
            st.sampled_from(["<|end|>", "<|start|>", "<|eos|>", " ", "\n", "é🙂", "cat", "{{ 1 }}", "<|"])
        ).map("".join)
    ]
    * 2
)
def test_special_tokens_in_messages_are_escaped(renderer, prompt, completion):
    ((sequence,),) = renderer.build_trees(
        [Example([make_user_message(prompt)], ([make_assistant_message(completion)],))]
    )
    assert [token_id for token_id in sequence.ids if token_id < 5] == [3, 4, 3, 4]
    assert (
        renderer.tokenizer.decode(sequence.ids)
        == f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n{completion}<|end|>\n"
    )
    assert renderer.tokenizer.decode(sequence.ids[sequence.scored]).endswith(completion + "<|end|>")


def test_eos_is_in_loss_mask_when_it_is_also_pad_token(build_renderer):
    renderer = build_renderer(None)
    assert renderer.tokenizer.pad_token == renderer.tokenizer.eos_token
    assert decode_loss_tokens(renderer, "red", " cat") == [" cat<|eos|>"]


def test_completion_continues_prefilled_think_tag(build_renderer):
    completions = ["<think>hm</think>cat", "hm</think>cat", "<thin> dog"]
    loss_texts = decode_loss_tokens(
        build_renderer(PREFILLS_THINK_TAG),
        [make_user_message("red")],
        *([make_assistant_message(text)] for text in completions),
    )
    assert loss_texts == ["hm</think>cat<|end|>", "hm</think>cat<|end|>", "\n</think>\n\n<thin> dog<|end|>"]


@pytest.mark.parametrize("template", [DROPS_ALL_REASONING, DROPS_EARLIER_REASONING])
def test_completion_keeps_reasoning_that_template_drops(build_renderer, template):
    completions = ["<think>hm</think>cat", "<thin> dog", "bird"]
    loss_texts = decode_loss_tokens(
        build_renderer(template),
        [make_user_message("red")],
        *([make_assistant_message(text)] for text in completions),
    )
    assert loss_texts == [text + "<|end|>" for text in completions]


def test_loss_mask_covers_every_assistant_turn(renderer):
    turns = [
        make_user_message("red"),
        make_assistant_message("cat"),
        make_user_message("cat"),
        make_assistant_message("red"),
    ]
    assert decode_loss_tokens(renderer, [], turns) == ["cat<|end|>red<|end|>"]
    assert decode_loss_tokens(renderer, turns[:3], turns[3:]) == ["red<|end|>"]


def test_turn_rewritten_in_history_gets_separate_sequence(build_renderer):
    turns = [
        make_user_message("red"),
        make_assistant_message("<think>a</think>cat"),
        make_user_message("blue"),
        make_assistant_message("<think>b</think>dog"),
    ]
    loss_texts = decode_loss_tokens(build_renderer(DROPS_EARLIER_REASONING), [], turns)
    assert loss_texts == ["<think>a</think>cat<|end|>", "<think>b</think>dog<|end|>"]


def test_completions_keep_their_common_prefix(renderer):
    history = "\n\nHuman: red\n\nAssistant: blue\n\nHuman: green\n\nAssistant: "
    (example,) = read_dataset([{"chosen": history + "Yes, cat", "rejected": history + "Yesterday"}])
    assert decode_loss_tokens(renderer, example.prompt, *example.completions) == [
        "Yes, cat<|end|>",
        "Yesterday<|end|>",
    ]


def test_token_spanning_prompt_boundary_belongs_to_completion(build_renderer):
    assert decode_loss_tokens(build_renderer(None), "red ", "cat") == [" cat<|eos|>"]


def test_loss_mask_covers_first_token_of_document(renderer):
    assert decode_loss_tokens(renderer, "", "red cat") == ["red cat<|eos|>"]


def test_strings_become_chat_turns_unless_template_is_none(build_renderer):
    example = Example("red", ("cat",))
    assert (
        build_renderer().render_text(example, 0)
        == "<|start|>user\nred<|end|>\n<|start|>assistant\ncat<|end|>\n"
    )
    assert build_renderer(chat_template="none").render_text(example, 0) == "redcat<|eos|>"


def test_base_model_gets_plain_template_and_one_bos(build_renderer):
    renderer = build_renderer(None, wrap="<|bos|> $A")
    assert (
        renderer.render_text(Example([make_user_message("red")], ([make_assistant_message("cat")],)), 0)
        == "<|bos|>User: red\n\nAssistant: cat<|eos|>"
    )
    assert renderer.render_text(Example("red", (" cat",)), 0) == "<|bos|>red cat<|eos|>"


def test_template_error_includes_row_location(build_renderer):
    renderer = build_renderer(
        "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + CHATML
    )
    with pytest.raises(DataError, match=r"line 7.*no system role"):
        renderer.build_trees(
            [
                Example(
                    [{"role": "system", "content": "a"}], ([make_assistant_message("b")],), location="line 7"
                )
            ]
        )


def test_rows_dropped_by_max_length_are_counted(renderer):
    long_text = "cat " * 40
    texts = [
        ("red", "cat", "dog"),
        (long_text, "cat", "dog"),
        ("red", long_text + "a", long_text + "b"),
        ("red", long_text, "dog"),
    ]
    examples = [
        Example(prompt, tuple(completions), (Comparison(0, 1, 0.8),)) for prompt, *completions in texts
    ]
    dataset = tokenized_dataset.TokenizedDataset(examples, renderer, 24)
    assert dataset.dropped == {tokenized_dataset.PROMPT_TOO_LONG: 1, tokenized_dataset.SAME_WITHIN_LIMIT: 1}
    assert (list(dataset.example_indices), dataset.truncated_count, dataset[1].comparisons) == (
        [0, 3],
        1,
        (Comparison(0, 1, 0.8),),
    )
    assert len(dataset[1].tree[0].ids) == 24
    assert (
        4 not in dataset[1].tree[0].ids[dataset[1].tree[0].scored]
    )  # A truncated completion has no terminator.
    with pytest.raises(DataError, match=r"only 1 of 3 rows.*--max-length \d+"):
        tokenized_dataset.TokenizedDataset(examples[:3], renderer, 24).validate_row_count("data")


def test_tool_call_is_rendered_or_rejected(renderer, build_renderer):
    call = make_assistant_message("") | {
        "tool_calls": [{"type": "function", "function": {"name": "feed", "arguments": {"cat": 1}}}]
    }
    assert '"name": "feed"' in decode_loss_tokens(build_renderer(None), [make_user_message("red")], [call])[0]
    with pytest.raises(DataError, match="leaves its tool calls out"):
        decode_loss_tokens(renderer, [make_user_message("red")], [call])


def test_image_content_is_rejected(renderer):
    with pytest.raises(DataError, match="reads only text"):
        decode_loss_tokens(
            renderer,
            [make_user_message([{"type": "image", "path": "cat.png"}])],
            [make_assistant_message("cat")],
        )
