import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from preferent.runs import throughput
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.modeling.model_shape import FlopCounter
from tests import tiny


def test_each_step_logs_tokens_per_second_and_peak_memory(train, monkeypatch):
    clock = iter(range(0, 100, 2))
    monkeypatch.setattr(throughput, "time", type("Time", (), {"perf_counter": lambda: next(clock)}))
    pair = {"prompt": "red green blue", "chosen": " cat dog", "rejected": " bird"}
    run = train("dpo", data=[pair] * 3, batch_size=2, chat_template="none")
    tokenizer = tiny.build_tokenizer()
    prompt_length, *lengths = (len(tokenizer.encode(text)) for text in pair.values())
    row_length = prompt_length + sum(lengths) + 2  # Each completion has an end-of-sequence token.
    assert tiny.read_metric(run, "tokens_per_second") == [2 * row_length / 2, row_length / 2]
    assert all(0.1 < peak < 1000 for peak in tiny.read_metric(run, "peak_memory_gib"))


@pytest.mark.parametrize(("architecture", "is_frozen"), [("llama", False), ("mixtral", False), ("phi", True)])
def test_flop_count_matches_torch_flop_counter(model_of, architecture, is_frozen):
    model = AutoModelForCausalLM.from_pretrained(
        model_of(architecture), attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(not is_frozen)
    model.get_input_embeddings().requires_grad_(True)
    sequence, config = build_sequence([], np.arange(5, 25)), model.config
    with FlopCounterMode(display=False) as torch_counter:
        model(torch.from_numpy(sequence.ids).long()[None]).logits.sum().backward()
    # Eager attention also multiplies the masked keys.
    distances = np.subtract.outer(np.arange(20), np.arange(20))
    masked_count = ((distances < 0) | (distances >= (getattr(config, "sliding_window", None) or 20))).sum()
    masked_flops = 12 * config.hidden_size * config.num_hidden_layers * masked_count
    expected = torch_counter.get_total_flops() - masked_flops
    assert FlopCounter(model).compute_workload([[sequence]]) == (20, pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312)],
)
def test_peak_flops_follow_device_name(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert throughput.get_peak_flops.__wrapped__(torch.device("cuda"), torch.bfloat16) == tflops * 1e12


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_cuda_run_logs_mfu(train, precision):
    assert all(0 < mfu < 1 for mfu in tiny.read_metric(train("sft", precision=precision), "mfu"))
