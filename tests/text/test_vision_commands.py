"""Every text command on a vision-language model, with images that decide the right answer."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import preferent
from preferent.annotation.collection import wait_for_labels
from preferent.data import images
from preferent.data.label_store.store import LabelStore
from preferent.data.reader import read_dataset
from preferent.errors import ConfigError, DataError, ModelError
from preferent.text.modeling import image_encoder
from preferent.text.modeling.generic_classifier import build_classifier_class
from preferent.text.modeling.image_cache import ImageCache
from tests import launched, mock_server, tiny, tiny_vision
from tests.scripted_annotator import run_scripted_annotator
from tests.tiny_vision import make_color_pairs

OPTIONS = {"precision": "fp32", "batch_size": 4, "lr": 3e-3, "eval_fraction": 0}


@pytest.fixture
def model(tmp_path_factory):
    return tiny_vision.get_model(tmp_path_factory, "idefics3")


def encode_with_processor(directory, row, completion):
    processor = transformers.AutoProcessor.from_pretrained(directory)
    content = [{"type": "image", "image": row["images"][0]}, {"type": "text", "text": row["prompt"]}]
    messages = [
        tiny.make_user_message(content),
        tiny.make_assistant_message([{"type": "text", "text": completion}]),
    ]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")


def test_dpo_learns_from_images_and_encodes_each_once(model, tmp_path, monkeypatch):
    image_cache, tower_calls = ImageCache(0, 2**20), []
    monkeypatch.setattr(image_encoder, "get_image_cache", lambda: image_cache)
    tower_class = transformers.models.idefics3.modeling_idefics3.Idefics3VisionTransformer
    forward = tower_class.forward
    monkeypatch.setattr(
        tower_class, "forward", lambda *args, **kwargs: tower_calls.append(1) or forward(*args, **kwargs)
    )
    options = OPTIONS | {"eval_fraction": 0.4, "epochs": 3, "processor_kwargs": ["do_image_splitting=false"]}
    summary = preferent.dpo(model=model, data=make_color_pairs(40), out=tmp_path / "run", **options)
    assert summary["data"]["held_out"] > 8
    assert summary["eval"]["accuracy"] == 1
    assert len(tower_calls) == 40
    assert not transformers.AutoProcessor.from_pretrained(
        tmp_path / "run/model"
    ).image_processor.do_image_splitting


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_5", "gemma4"])
def test_saved_model_runs_on_images_in_its_own_class(tmp_path_factory, tmp_path, family):
    model, rows = tiny_vision.get_model(tmp_path_factory, family), make_color_pairs(2)
    preferent.sft(model=model, data=rows, out=tmp_path / "run", **OPTIONS)
    directory = tmp_path / "run/model"
    (architecture,) = transformers.AutoConfig.from_pretrained(model).architectures
    trained, initial = (
        getattr(transformers, architecture).from_pretrained(path) for path in (directory, model)
    )
    inputs = encode_with_processor(directory, rows[0], rows[0]["chosen"])
    with torch.no_grad():
        trained_log_prob, initial_log_prob = (
            item(**inputs)
            .logits[0, -4:-2]
            .log_softmax(-1)
            .gather(1, inputs["input_ids"][0, -3:-1, None])
            .sum()
            for item in (trained, initial)
        )
    assert trained_log_prob > initial_log_prob


@pytest.mark.parametrize(("family", "lora_rank"), [("idefics3", 0), ("gemma3", 0), ("gemma4", 2)])
def test_reward_model_scores_equal_plain_classifier(tmp_path_factory, tmp_path, family, lora_rank):
    model, rows = tiny_vision.get_model(tmp_path_factory, family), make_color_pairs(2)
    preferent.reward(model=model, data=rows, out=tmp_path / "run", lora_rank=lora_rank, **OPTIONS)
    scored_rows = tiny.read_rows(
        preferent.score(model=tmp_path / "run", data=rows, out=tmp_path / "scores.jsonl")
    )
    directory = tmp_path / "run/model"
    config = transformers.AutoConfig.from_pretrained(directory)
    classifier_class = getattr(transformers, config.architectures[0], None) or build_classifier_class(
        type(config)
    )
    classifier = classifier_class.from_pretrained(directory)
    for row, scored_row in zip(rows, scored_rows, strict=True):
        expected = classifier(**encode_with_processor(directory, row, row["chosen"])).logits.item()
        assert scored_row["score_chosen"] == pytest.approx(expected, abs=1e-5)
        assert expected != 0


def test_kto_resumes_exactly_on_embedded_images(model, tmp_path, stop_after):
    rows = [
        {
            "images": row["images"],
            "prompt": row["prompt"],
            "completion": "red",
            "label": row["chosen"] == "red",
        }
        for row in make_color_pairs(8)
    ]
    options = OPTIONS | {"model": model, "data": rows, "max_steps": 3, "lora_rank": 2}
    preferent.kto(out=tmp_path / "expected", **options)
    stop_after(1)
    with pytest.raises(KeyboardInterrupt):
        preferent.kto(out=tmp_path / "resumed", **options)
    preferent.kto(out=tmp_path / "resumed", **options)
    tiny.assert_same_run(tmp_path / "expected", tmp_path / "resumed")


@pytest.mark.parametrize(("command", "family"), [("grpo", "qwen3_5"), ("ppo", "gemma3")])
def test_online_method_passes_images_to_reward(tmp_path_factory, tmp_path, command, family):
    rows = [
        {"image": row["images"][0], "prompt": row["prompt"], "color": row["chosen"]}
        for row in make_color_pairs(6)
    ]

    def score_completions(completions, image, color):
        assert ["red" if item.getpixel((0, 0))[0] > 128 else "blue" for item in image] == color
        return tiny.score_lowercase_fraction([completion[0]["content"] for completion in completions])

    options = OPTIONS | {
        "batch_size": 2,
        "group_size": 2,
        "max_new_tokens": 4,
        "max_steps": 2,
        "eval_fraction": 0.3,
        "beta": 0.1,
    }
    model = tiny_vision.get_model(tmp_path_factory, family)
    summary = getattr(preferent, command)(
        model=model, data=rows, reward=score_completions, out=tmp_path / "run", **options
    )
    assert summary["examples"][0]["images"][0].startswith("data:image/jpeg;base64,")
    assert "data:image/jpeg;base64," in (tmp_path / "run/report.html").read_text()


def test_sharded_ranks_equal_one_process(tmp_path_factory, tmp_path):
    """One rank has an image in a step in which the other has only text."""
    rows = [{"prompt": "color?", "image": tiny_vision.make_image(0)}, {"prompt": "red cat"}]
    options = OPTIONS | {"batch_size": 2, "group_size": 2, "max_new_tokens": 3, "max_steps": 2}
    options |= {"model": tiny_vision.get_model(tmp_path_factory, "qwen3_vl"), "data": rows}
    options["reward"] = lambda completion_ids: [sum(ids) % 7 for ids in completion_ids]
    launched.call_on_two_ranks(
        lambda: preferent.grpo(out=tmp_path / "sharded", shard=True, **options), tmp_path
    )
    preferent.grpo(out=tmp_path / "expected", **options)
    actual, expected = (tiny.read_metric(tmp_path / name, "grad_norm") for name in ("sharded", "expected"))
    assert actual == pytest.approx(expected, rel=1e-3)


def read_request_images(request):
    urls = [
        part["image_url"]["url"] for part in request["messages"][0]["content"] if part["type"] == "image_url"
    ]
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]


def test_images_survive_sample_judge_and_dpo(model, server, tmp_path):
    rows = [{"images": row["images"], "prompt": row["prompt"]} for row in make_color_pairs(4)]
    expected_images = {np.asarray(row["images"][0]).tobytes() for row in rows}
    samples = preferent.sample(
        model=model, data=rows, out=tmp_path / "a/samples.jsonl", group_size=2, max_new_tokens=3
    )
    server.handler = lambda request: mock_server.make_log_prob_completion({"1": 0.6, "2": 0.4})
    preferent.judge(model="big", server=server.address, data=samples, out=tmp_path / "b/labels.jsonl")
    assert {
        image.tobytes() for request in server.requests for image in read_request_images(request)
    } == expected_images
    labels = (tmp_path / "b").rename(tmp_path / "c") / "labels.jsonl"
    prompts = [example.prompt for example in read_dataset(labels)]
    assert {
        np.asarray(image).tobytes() for prompt in prompts for image in images.load_prompt_images(prompt)
    } == expected_images
    summary = preferent.dpo(
        model=model, data=labels, out=tmp_path / "run", allow_untrusted_judge=True, **OPTIONS
    )
    assert summary["data"]["train"] == 4


def test_embedded_images_survive_annotate(tmp_path, monkeypatch):
    rows = [
        {"images": row["images"], "prompt": "color?", "response_a": "red", "response_b": "blue"}
        for row in make_color_pairs(2)
    ]
    store_path = tmp_path / "store/colors.labels"

    def annotate_all_questions():
        with run_scripted_annotator(store_path, len), LabelStore(store_path) as store:
            wait_for_labels(store, url="")
        raise KeyboardInterrupt

    monkeypatch.setattr("preferent.workflows.annotate._wait_for_interrupt", annotate_all_questions)
    preferent.annotate(rows, store=store_path, port=0)
    directory = store_path.parent.rename(tmp_path / "moved")
    parts = [example.prompt[0]["content"][0] for example in read_dataset(directory / "colors.labels")]
    assert all(part["path"].startswith(str(directory)) for part in parts)
    assert {images.get_part_image(part).load().tobytes() for part in parts} == {
        row["images"][0].tobytes() for row in rows
    }


def test_local_judge_equals_plain_model(tmp_path_factory, tmp_path):
    model = tiny_vision.get_model(tmp_path_factory, "gemma3")
    rows = [{"images": row["images"], "prompt": "color?", "completion": "red"} for row in make_color_pairs(2)]
    preferent.judge(
        model=model,
        data=rows,
        out=tmp_path / "scores.jsonl",
        pointwise=True,
        template="{prompt} {response}\nScore:",
    )
    plain, processor = (
        transformers.AutoModelForImageTextToText.from_pretrained(model),
        transformers.AutoProcessor.from_pretrained(model),
    )
    for row, scored_row in zip(rows, tiny.read_rows(tmp_path / "scores.jsonl"), strict=True):

        def compute_probability(label, row=row):
            content = [{"type": "image"}, {"type": "text", "text": "color? red"}]
            text = processor.apply_chat_template(
                [tiny.make_user_message(content)], add_generation_prompt=True
            )
            inputs = processor(
                text=f"{text}Score:{label}",
                images=row["images"],
                add_special_tokens=False,
                return_tensors="pt",
            )
            log_probs = plain(**inputs).logits[0, -len(label) - 1 : -1].log_softmax(-1)
            return log_probs.gather(1, inputs["input_ids"][0, -len(label) :, None]).sum().exp().item()

        probabilities = np.array(
            [compute_probability(f"{score}") + compute_probability(f" {score}") for score in range(1, 11)]
        )
        probabilities[0] -= probabilities[9]
        assert scored_row["score"] == pytest.approx(np.average(range(1, 11), weights=probabilities), abs=1e-4)


def test_eval_shows_images_to_judge_and_in_examples(model, server, tmp_path):
    preferent.sft(model=model, data=make_color_pairs(2), out=tmp_path / "run", **OPTIONS | {"lr": 0.05})
    server.handler = lambda request: mock_server.make_log_prob_completion({"1": 0.6, "2": 0.4})
    summary = preferent.eval(
        model=tmp_path / "run",
        baseline=model,
        data=make_color_pairs(5)[2:],
        judge="big",
        server=server.address,
        out=tmp_path / "eval",
        max_new_tokens=3,
    )
    assert server.requests
    assert all(len(read_request_images(request)) == 1 for request in server.requests)
    assert summary["examples"][0]["prompt"] == "[image]color?"
    assert len(summary["examples"][0]["images"]) == 1


def test_data_check_counts_image_tokens(model):
    report = str(preferent.data.check(make_color_pairs(2), model=model))
    assert "User:<image>color?" in report
    assert "\ufdd0" not in report


def test_text_model_and_misspelled_setting_are_rejected(model, model_of, tmp_path):
    options = {"data": make_color_pairs(2), "out": tmp_path / "out.jsonl"}
    with pytest.raises(DataError, match=r"row 1: .* reads only text"):
        preferent.sample(model=model_of("llama"), **options)
    with pytest.raises(ModelError, match="reads only text"):
        preferent.judge(model=model_of("llama"), **options)
    with pytest.raises(ConfigError, match="Did you mean `do_image_splitting`"):
        preferent.sample(model=model, processor_kwargs={"do_image_spliting": False}, **options)
