import io
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import preferent
from preferent.cli import main
from preferent.common.formatting import escape_control_characters
from preferent.errors import DataError
from preferent.text.generation.streaming import remove_unstable_suffix
from tests import tiny

GREEDY_OPTIONS = {"temperature": 0, "max_new_tokens": 8, "precision": "fp32"}
GREEDY_ARGUMENTS = ["--temperature", "0", "--max-new-tokens", "8", "--precision", "fp32"]


def generate_expected_responses(directory, texts, system_prompt=None):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
    )
    messages, responses = [{"role": "system", "content": system_prompt}] if system_prompt else [], []
    for text in texts:
        messages.append(tiny.make_user_message(text))
        input_ids = torch.tensor(
            [tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids]
        )
        output_ids = model.generate(input_ids, max_new_tokens=8, do_sample=False, eos_token_id=[2, 4])
        response = tokenizer.decode(output_ids[0, input_ids.shape[1] :], skip_special_tokens=True)
        messages.append(tiny.make_assistant_message(response))
        responses.append(escape_control_characters(response) + "\n")
    return responses


def test_conversations_match_transformers(model, model_of, capsys, monkeypatch):
    baseline = model_of("bloom")
    monkeypatch.setattr("sys.stdin", io.StringIO("red cat\n\nblue dog\r\n/clear\nbird"))
    main(["chat", str(model), "--baseline", str(baseline), "--system-prompt", "never", *GREEDY_ARGUMENTS])
    expected_lines = [
        f"[baseline] {baseline_response}[model] {response}"
        for texts in (["red cat", "blue dog"], ["bird"])
        for baseline_response, response in zip(
            *(generate_expected_responses(path, texts, "never") for path in (baseline, model)), strict=True
        )
    ]
    assert capsys.readouterr().out == "".join(expected_lines)


@pytest.mark.parametrize("seed", range(3))
def test_streamed_text_is_escaped_and_ends_before_stop_string(model, monkeypatch, seed):
    def collect_chunks(**options):
        chunks = []
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", io.StringIO())
            patch.setattr("sys.stdout.write", chunks.append)
            preferent.chat(model, prompt="red", seed=seed, max_new_tokens=60, temperature=2.0, **options)
        return list(filter(None, chunks))

    chunks = collect_chunks()
    text = "".join(chunks)
    assert len(chunks) > 3 and text == escape_control_characters(text)
    stop = next(first + second for first, second in pairwise(chunks[1:]) if "\\" not in first + second)
    assert "".join(collect_chunks(stop=stop)) == text.partition(stop)[0] + "\n"


@pytest.mark.parametrize(("text", "expected"), [("ab\ufffd", "ab"), ("a EN", "a "), ("a ENT", "a ENT")])
def test_unstable_suffix_is_removed(text, expected):
    assert remove_unstable_suffix(text, ["END"]) == expected


def test_oldest_turns_are_dropped_at_max_length(model, capsys):
    preferent.chat(model, prompt=["red cat", "blue dog", "/exit", "bird"], max_length=24, **GREEDY_OPTIONS)
    expected = [generate_expected_responses(model, [text])[0] for text in ("red cat", "blue dog")]
    assert capsys.readouterr().out == "".join(expected)


@pytest.mark.parametrize(("prompt", "message"), [("red " * 30, "--max-length"), ("\udcff", "UTF-8")])
def test_invalid_message_is_rejected(model, prompt, message):
    with pytest.raises(DataError, match=message):
        preferent.chat(model, prompt=prompt, max_length=24)
