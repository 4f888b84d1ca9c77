"""Plans for CUDA devices, whose memory queries are mocked, on models without weights."""

from functools import cache

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config

from preferent.distributed.device import DeviceConfig
from preferent.distributed.runtime import Runtime
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.modeling import activation_checkpointing
from preferent.text.modeling.activation_checkpointing import estimate_activation_bytes, needs_checkpointing
from preferent.text.modeling.memory_planner import MemoryPlanner
from tests import tiny
from tests.text.modeling.checkpoints import build_trainable_model

GIB = 2**30
SHAPE_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}


@cache
def build_7b_lora_model():
    with torch.device("meta"):
        config = Qwen2Config(**SHAPE_7B, num_attention_heads=28, num_key_value_heads=4)
        model = AutoModelForCausalLM.from_config(config)
        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).get_base_model()


def plan_7b_lora(monkeypatch, total_gib, fraction=1.0, foreign_gib=0, token_budget=None):
    """Return the model and its budget. Weights and optimizer state take 15 GiB."""
    free_bytes = int((total_gib - foreign_gib - 15) * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, total_gib * GIB))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 15 * GIB)
    monkeypatch.setattr(activation_checkpointing, "_uncheckpointed_limits", {})
    runtime, model = Runtime(), build_7b_lora_model()
    runtime.device_config = DeviceConfig(torch.device("cuda"), "bf16")
    batcher = MicroBatcher(runtime, token_budget)
    MemoryPlanner(model, batcher).plan(checkpoints_every_pass=False)
    return model, batcher.token_budget


@pytest.mark.parametrize(
    "device", [{"total_gib": 24}, {"total_gib": 80, "fraction": 0.3}, {"total_gib": 80, "foreign_gib": 56}]
)
def test_7b_lora_fits_24_gib_and_checkpoints_only_long_rows(monkeypatch, device):
    model, token_budget = plan_7b_lora(monkeypatch, **device)
    assert 4 * GIB < token_budget * estimate_activation_bytes(model, torch.bfloat16).stored < 8 * GIB
    assert not needs_checkpointing(model, token_budget) and needs_checkpointing(model, 4096)


def test_large_device_uses_only_saturating_budget(monkeypatch):
    model, token_budget = plan_7b_lora(monkeypatch, total_gib=141)
    assert 4096 <= token_budget <= 8192 and not needs_checkpointing(model, 16384)


def test_small_device_checkpoints_larger_micro_batches(monkeypatch):
    model, token_budget = plan_7b_lora(monkeypatch, total_gib=19)
    assert token_budget > 2048 and needs_checkpointing(model, 1024)


def test_explicit_budget_is_kept_and_checkpointed(monkeypatch):
    model, token_budget = plan_7b_lora(monkeypatch, total_gib=24, token_budget=8192)
    assert token_budget == 8192 and needs_checkpointing(model, 8192)


@pytest.mark.parametrize(("architecture", "lora_rank"), [("llama", 0), ("qwen3", 4), ("mixtral", 0)])
def test_activation_estimate_is_close_to_saved_tensors(tmp_path, architecture, lora_rank):
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "head_dim": 32}
    trainable_model, _ = build_trainable_model(
        tiny.save_model(tmp_path, architecture, **shape), lora_rank=lora_rank
    )
    engine, sizes = trainable_model.engine, {}

    def record_size(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    sequences = [build_sequence([index], np.arange(20, 52)) for index in range(5, 13)]
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        log_probs = engine.compute_token_log_probs(sequences)
    for parameter in engine.model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    ratio = (
        len(log_probs) * estimate_activation_bytes(engine.model, torch.float32).stored / sum(sizes.values())
    )
    assert 1 < ratio < 1.7
