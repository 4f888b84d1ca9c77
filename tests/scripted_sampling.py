"""Helpers for generation tests, and a way to make the native backend emit scripted texts."""

from pathlib import Path

import numpy as np
import torch
import trl
from transformers import AutoTokenizer

from preferent.distributed.runtime import Runtime
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.generation import native_backend
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.generation.scheduler import PagedScheduler
from preferent.text.generation.token_sampling import sample_tokens
from preferent.text.model_source import ModelSource
from preferent.text.modeling.trainable_model import load_engine
from tests import tiny

PROMPT_IDS = [
    np.random.default_rng(length).integers(5, 290, length).astype(np.int32) for length in (1, 17, 4, 40)
]
MANY_STOP_IDS = list(range(10, 40))


def build_backend(directory, stop_ids=None, **sampling):
    source = ModelSource(directory)
    engine = load_engine(source, Runtime("fp32"))
    if stop_ids:
        engine.model.generation_config.eos_token_id = stop_ids
    params = SamplingParams(**{"max_new_tokens": 20} | sampling)
    return build_generation_backend(engine, ChatRenderer(source), params)


def get_token_ids(groups):
    return [[completion.token_ids.tolist() for completion in group] for group in groups]


def script_completions(monkeypatch, model_directory, texts):
    """Completion `index` of each group becomes `texts[index]`, which includes its terminator."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    token_ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    scripted_rows = []  # Each row's token ids from its next step on.
    decode_round = PagedScheduler._decode_round

    def decode_scripted_round(scheduler, step_count):
        sequences = [row.sequence for row in scheduler._rows]
        scripted_rows[:] = [
            iter(
                token_ids[(row.request_id * row.request.group_size + row.member_index) % len(texts)][
                    len(row.token_ids) :
                ]
            )
            for row in sequences
        ]
        return decode_round(scheduler, step_count)

    def force_tokens(params, logits, uniform_samples):
        forced_logits = torch.full_like(logits, -1e4)
        for row, remaining_ids in enumerate(scripted_rows):
            forced_logits[row, next(remaining_ids, 0)] = 0
        return sample_tokens(params, forced_logits, uniform_samples)

    monkeypatch.setattr(PagedScheduler, "_decode_round", decode_scripted_round)
    monkeypatch.setattr(native_backend, "sample_tokens", force_tokens)
    return token_ids


def save_model_with_template(directory, template_name, special_tokens):
    """A tiny model with one of TRL's chat templates. The last of `special_tokens` is its EOS token."""
    template = (Path(trl.__file__).parent / "chat_templates" / f"{template_name}.jinja").read_text()
    tokenizer = tiny.build_tokenizer(template)
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    tokenizer.eos_token = special_tokens[-1]
    return tiny.save_model(directory, tokenizer=tokenizer, eos_token_id=tokenizer.eos_token_id)
