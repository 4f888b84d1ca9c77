"""Passes with images against plain transformers, with each model's own processor and chat template."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers

from preferent.data.reader import read_dataset
from preferent.distributed.runtime import Runtime
from preferent.text.data import image_tokens
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.model_source import ModelSource
from preferent.text.modeling.image_cache import EncodedImage, ImageCache
from preferent.text.modeling.trainable_model import load_engine
from tests import tiny_vision
from tests.tiny import make_assistant_message
from tests.tiny_vision import make_image

WIDE, TALL, OTHER_WIDE = (
    make_image(0, (32, 16)),
    make_image(1, (16, 24), (200, 60, 60)),
    make_image(2, (32, 16), (40, 200, 90)),
)


def make_user_turn(*items):
    parts = [
        {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}
        for item in items
    ]
    return {"role": "user", "content": parts}


PROMPTS = [
    [make_user_turn(WIDE, "red cat")],
    [make_user_turn(OTHER_WIDE, "red cat")],
    [make_user_turn(WIDE, "blue dog runs")],
    [
        make_user_turn("bird", TALL, WIDE, "sings"),
        make_assistant_message([{"type": "text", "text": "no"}]),
        make_user_turn(TALL, TALL),
    ],
    [make_user_turn("green today")],
]
COMPLETIONS = ["cat sleeps often", "cat runs"]


@pytest.fixture(scope="module")
def load_family(tmp_path_factory):
    @cache
    def load_models(family):
        source = ModelSource(directory := tiny_vision.get_model(tmp_path_factory, family))
        renderer, engine = ChatRenderer(source), load_engine(source, Runtime("fp32"), torch.float32)
        plain = transformers.AutoModelForImageTextToText.from_pretrained(directory)
        return renderer, engine, plain, transformers.AutoProcessor.from_pretrained(directory)

    return load_models


def read_examples():
    chosen, rejected = ([make_assistant_message(text)] for text in COMPLETIONS)
    return list(
        read_dataset([{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt in PROMPTS])
    )


def compute_plain_log_prob(model, processor, prompt, sequence):
    conversation = [
        *prompt,
        make_assistant_message([{"type": "text", "text": COMPLETIONS[sequence.completion_index]}]),
    ]
    inputs = processor.apply_chat_template(conversation, tokenize=True, return_dict=True, return_tensors="pt")
    expected_ids = inputs["input_ids"][0]
    ids = np.where(sequence.ids < image_tokens.FIRST_IMAGE_ID, sequence.ids, model.config.image_token_id)
    assert ids.tolist() == expected_ids.tolist()
    log_probs = model(**inputs).logits[0, :-1].log_softmax(-1)
    return log_probs.gather(1, expected_ids[1:, None])[sequence.scored[1:]].sum()


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_log_probs_and_gradients_equal_plain_transformers(load_family, family):
    renderer, engine, plain, processor = load_family(family)
    trees = renderer.build_trees(read_examples())
    expected = torch.stack(
        [
            compute_plain_log_prob(plain, processor, prompt, sequence)
            for prompt, tree in zip(PROMPTS, trees, strict=True)
            for sequence in tree
        ]
    )
    assert abs(expected[0] - expected[2]) > 1e-2, "the image must affect the log-prob"
    weights = torch.linspace(-1, 2, len(expected))
    expected_gradients = torch.autograd.grad(expected @ weights, list(plain.get_decoder().parameters()))
    parameters = list(engine.model.get_decoder().requires_grad_().parameters())
    assert engine.is_packed
    for is_packed in (False, True):
        engine.set_packing(is_packed)
        actual = engine.log_probabilities(trees)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-5)
        gradients = torch.autograd.grad(actual @ weights, parameters)
        for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
            assert (gradient.to_dense() - expected_gradient).norm() <= 1e-3 * expected_gradient.norm() + 1e-5


@pytest.mark.parametrize(
    ("family", "is_packed"),
    [*((name, True) for name in tiny_vision.FAMILIES), ("gemma3", False), ("qwen3_vl", False)],
)
def test_sampler_log_probs_equal_trainer_log_probs(load_family, family, is_packed):
    renderer, engine, *_ = load_family(family)
    engine.set_packing(is_packed)
    prompts = renderer.encode_prompts(read_examples())
    groups = build_generation_backend(engine, renderer, SamplingParams(5)).generate(prompts, 2)
    sequences = [
        build_sequence(prompt, completion.token_ids)
        for prompt, group in zip(prompts, groups, strict=True)
        for completion in group
    ]
    engine.set_packing(True)
    with torch.no_grad():
        expected = engine.compute_token_log_probs(sequences)
    actual = np.concatenate([completion.log_probs for group in groups for completion in group])
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(
    "family",
    ["idefics3", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gemma3", "gemma4", "qwen3_vl"))],
)
def test_bf16_decoder_with_fp32_tower_matches_fp32(load_family, tmp_path_factory, family):
    """These are the dtypes of full fine-tuning in bf16."""
    renderer, fp32_engine, *_ = load_family(family)
    engine = load_engine(
        ModelSource(tiny_vision.get_model(tmp_path_factory, family)), Runtime("bf16"), torch.float32
    )
    for parameter in (*engine.model.get_decoder().parameters(), *engine.model.lm_head.parameters()):
        parameter.data = parameter.data.bfloat16()
    prompts = renderer.encode_prompts(read_examples()[:3])
    completions = [
        item for (item,) in build_generation_backend(engine, renderer, SamplingParams(4)).generate(prompts)
    ]
    sequences = [
        build_sequence(prompt, item.token_ids) for prompt, item in zip(prompts, completions, strict=True)
    ]
    with torch.no_grad():
        actual, expected = (item.compute_token_log_probs(sequences).cpu() for item in (engine, fp32_engine))
    np.testing.assert_allclose(actual, expected, atol=0.25)
    np.testing.assert_allclose(np.concatenate([item.log_probs for item in completions]), expected, atol=0.25)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@torch.no_grad()
def test_cached_prefix_with_image_keeps_log_probs(load_family, family):
    renderer, engine, *_ = load_family(family)
    first, _, second, *_ = renderer.build_trees(read_examples())
    expected = engine.log_probabilities([first, second])
    prefix_length = np.flatnonzero(first[0].ids >= image_tokens.FIRST_IMAGE_ID)[-1] + 1
    engine.cache_prefix(first[0].ids[:prefix_length])
    actual = engine.log_probabilities([first, second])
    engine.cache_prefix(first[0].ids[:0])
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-5)


@torch.no_grad()
def test_sampled_image_token_is_text(load_family):
    renderer, engine, *_ = load_family("idefics3")
    prompt = renderer.encode_prompts(read_examples())[0]
    sequences = [build_sequence(prompt, ids) for ids in ([40], [40, renderer.images.soft_token_id, 41])]
    log_probs = engine.compute_token_log_probs(sequences)
    assert log_probs.isfinite().all()
    torch.testing.assert_close(log_probs[0], log_probs[1])


def test_colliding_images_get_distinct_ids(load_family, monkeypatch):
    renderer, *_ = load_family("gemma3")
    monkeypatch.setattr(image_tokens, "_images_by_id", {})
    monkeypatch.setattr(image_tokens, "hash_text", lambda text: 7)
    first, second, third, *_ = (ids.max() for ids in renderer.encode_prompts(read_examples()))
    assert first == third != second


def test_cache_keeps_earliest_in_file_and_latest_in_memory():
    images = [EncodedImage(torch.full((1, 4, 64), float(index)), torch.zeros(0, 5)) for index in range(10)]
    image_cache = ImageCache(max_memory_bytes=2 * 1024, max_file_bytes=4 * 1024)
    for index, image in enumerate(images):
        image_cache.put(index, image)
    hits = {index: image for index in range(10) if (image := image_cache.get(index))}
    assert list(hits) == [0, 1, 2, 8, 9]
    assert all(image.embeddings.equal(images[index].embeddings) for index, image in hits.items())
