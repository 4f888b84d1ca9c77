"""The decoding step: what a CUDA graph requires of it, its fused projections, and its startup check."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from triton.runtime.jit import JITFunction

from preferent.kernels import fast_path
from preferent.text.generation import decoder as decoder_module
from preferent.text.generation import fused_projections
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.decoder import DecodeRow
from preferent.text.generation.decoder_check import select_decoder
from preferent.text.generation.stop_condition import StopCondition
from preferent.text.generation.token_sampling import sample_tokens
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.patching import override_forwards, patch_layers
from tests.kernels.conftest import fallback_messages  # noqa: F401
from tests.text.generation.decoding_models import (
    GPU_LIKE_LIMITS,
    MODEL_NAMES,
    TOKEN_IDS,
    assert_matches_transformers,
    build_decoder,
    build_engine,
    build_scheduler,
    get_reference_model,
    run_requests,
)

PROMPTS = [TOKEN_IDS[:45], TOKEN_IDS[100:103]]


class OperatorTrace(TorchDispatchMode):
    """Records what a graph would freeze: operators, shapes, scalars, and the addresses of outside tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self._temporary_storages = [], {}

    def record(self, operator, args, kwargs):
        def describe_tensor(tensor):
            is_temporary = id(tensor.untyped_storage()) in self._temporary_storages
            return tensor.shape, None if is_temporary else tensor.data_ptr()

        self.calls.append((operator, tree_map_only(torch.Tensor, describe_tensor, (args, kwargs))))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.record(operator, args, kwargs)
        has_mask_index = operator is torch.ops.aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if operator is not torch.ops.aten.index.Tensor or has_mask_index:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        outputs = operator(*args, **kwargs or {})
        input_storages = find_storages((args, kwargs))
        self._temporary_storages |= {
            key: storage for key, storage in find_storages(outputs).items() if key not in input_storages
        }
        return outputs


class ForbidHostTransfers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = {"tolist", "numpy", "cpu", "item", "__bool__", "__int__", "tensor", "new_tensor", "as_tensor"}
        assert getattr(function, "__name__", "") not in names
        return function(*args, **kwargs or {})


def find_storages(values):
    storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {id(storage): storage for storage in storages}


def launches_kernel(operator):
    if isinstance(operator, JITFunction):
        return True
    return not operator.is_view and "empty" not in str(operator) and "_unsafe_view" not in str(operator)


def add_adapter(model, **options):
    torch.manual_seed(0)
    config = LoraConfig(
        r=4, lora_alpha=12, init_lora_weights=False, **{"target_modules": "all-linear"} | options
    )
    return get_peft_model(model, config).get_base_model().eval()


def build_lora_model(name, **options):
    return add_adapter(deepcopy(get_reference_model(name)), **options)


def trace_gpu_steps(model, monkeypatch):
    """Return the traces of a step on two batches of one bucket, with other rows and a reallocated cache.

    The ops dispatch as they do on CUDA. Triton launches are only recorded, so their checks are skipped.
    """
    engine = build_engine(model, on_cpu=False)
    trace = OperatorTrace()
    monkeypatch.setattr(
        JITFunction, "run", lambda kernel, *args, **kwargs: trace.record(kernel, args, kwargs)
    )
    monkeypatch.setattr(fast_path, "TRITON_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(fast_path, "_compute_relative_error", lambda *_: torch.zeros(()))
    monkeypatch.setattr(decoder_module, "prepack_projections", fused_projections.fuse_projections_in_place)
    decoder = build_decoder(engine)

    def sample_first_token(logits, uniform_samples):
        tokens, *statistics = sample_tokens(SamplingParams(), logits, uniform_samples)
        return tokens.zero_(), *statistics

    samples = np.full((3, 2), 0.5, np.float32)
    short_rows = [DecodeRow(7, 3, 0, 1, index, [index], samples) for index in (1, 2, 3)]
    long_rows = [*short_rows, DecodeRow(9, 70, 0, 5, 4, [4, 5, 6], samples)]
    traces = []
    with torch.inference_mode():
        decoder.cache.resize_pages(8)
        decoder.resize_states(8)
        decoder.run_step(decoder.upload_batch(long_rows, 3), sample_first_token)
        for rows in (short_rows, long_rows):
            decoder.cache.resize_pages(8 + len(rows))
            table, trace.calls = decoder.upload_batch(rows, 3), []
            with trace, ForbidHostTransfers():
                decoder.run_step(table, sample_first_token)
            traces.append(trace.calls)
    return traces


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_step_has_static_shapes_and_addresses_and_no_host_synchronization(name, monkeypatch):
    first_trace, second_trace = trace_gpu_steps(get_reference_model(name), monkeypatch)
    assert first_trace == second_trace
    assert any("_attend_pages" in str(operator) for operator, _ in first_trace)


@pytest.mark.parametrize(("has_adapter", "max_kernels_per_layer"), [(False, 12), (True, 16)])
def test_step_launches_few_kernels_per_layer(monkeypatch, has_adapter, max_kernels_per_layer):
    """One of them merges the splits of attention, which a large batch does without."""
    model = build_lora_model("qwen2") if has_adapter else get_reference_model("qwen2")
    operators = [
        str(operator) for operator, _ in trace_gpu_steps(model, monkeypatch)[0] if launches_kernel(operator)
    ]
    first, second = (index for index, operator in enumerate(operators) if "_attend_pages" in operator)
    assert second - first <= max_kernels_per_layer, operators[first:second]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"]}),
        ("gpt2", {}),
        ("llama", {"use_dora": True}),
    ],
)
def test_decoding_with_adapter_matches_peft(name, options):
    model = build_lora_model(name, **options)
    scheduler = build_scheduler(build_decoder(build_engine(model)))
    assert_matches_transformers(model, run_requests(scheduler, PROMPTS, token_limit=4))


def test_decoding_in_bf16_with_adapter_is_close_to_fp32():
    model = build_lora_model("qwen2")
    scheduler = build_scheduler(build_decoder(build_engine(model, dtype=torch.bfloat16)))
    assert_matches_transformers(model, run_requests(scheduler, PROMPTS, token_limit=4), tolerance=0.3)


def test_decoding_with_adapter_on_4bit_base_matches_peft(model):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def load_model():
        base = AutoModelForCausalLM.from_pretrained(model, quantization_config=quantization, device_map="cpu")
        return add_adapter(base)

    patch_layers(patched_model := load_model(), on_cpu=True)
    scheduler = build_scheduler(build_decoder(Engine(patched_model)))
    assert_matches_transformers(load_model(), run_requests(scheduler, PROMPTS, token_limit=4), tolerance=0.05)


@pytest.mark.parametrize("storage", ["frozen", "adapter", "flat buffer", "separate"])
@torch.no_grad()
def test_projections_fused_in_place_follow_weight_updates_without_copies(storage):
    model = build_lora_model("qwen2") if storage == "adapter" else deepcopy(get_reference_model("qwen2"))
    model.requires_grad_(True) if storage in ("flat buffer", "separate") else None
    if storage == "flat buffer":
        matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(matrices), matrices)
    input_ids = torch.tensor(TOKEN_IDS[None, :5]).long()
    initial_logits = model(input_ids).logits
    projections = fused_projections.fuse_projections_in_place(model)
    projections += fused_projections.fuse_projections_in_place(model)  # As by a second backend.
    torch.testing.assert_close(model(input_ids).logits, initial_logits)
    storages = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    assert all(projection._weight.untyped_storage().data_ptr() in storages for projection in projections)

    for parameter in model.parameters():
        parameter.mul_(1.1) if parameter.requires_grad else None
    forwards = {}
    for projection in projections:
        projection.load_parameters()
        forwards |= projection.get_forwards()
    with override_forwards(forwards), OperatorTrace() as trace:
        logits = model.lm_head(model.model.layers[0].mlp(hidden_states := torch.randn(1, 3, 32)))
    torch.testing.assert_close(logits, model.lm_head(model.model.layers[0].mlp(hidden_states)))
    matmul_count = sum("mm" in str(operator) for operator, _ in trace.calls)
    assert matmul_count == {"frozen": 3, "adapter": 5, "flat buffer": 3, "separate": 4}[storage]
    with override_forwards(forwards):
        logits = model(input_ids).logits
    torch.testing.assert_close(logits, model(input_ids).logits)


def test_wrong_fused_projection_falls_back_and_logs_cause(monkeypatch, fallback_messages):  # noqa: F811
    model = get_reference_model("qwen2")
    monkeypatch.setattr(fused_projections.FusedProjection, "load_parameters", lambda _: None)  # No biases.
    engine = build_engine(model)
    with torch.inference_mode():
        decoder = select_decoder(engine, GPU_LIKE_LIMITS, can_fuse=True)
    assert len(fallback_messages) == 1
    assert "decoding with fused projections: its relative error" in fallback_messages[0]
    assert_matches_transformers(model, run_requests(build_scheduler(decoder), PROMPTS, token_limit=3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in ("qwen2", "longrope", "gemma2", "lfm2")]
    + [(name, torch.bfloat16) for name in ("qwen2", "gpt_oss", "qwen3_5")],
)
def test_graph_replay_matches_transformers(name, dtype, fallback_messages):  # noqa: F811
    model = get_reference_model(name)
    engine = build_engine(model, "cuda", dtype)
    with torch.inference_mode():
        decoder = select_decoder(engine, GPU_LIKE_LIMITS, can_fuse=True)
    sequences = run_requests(build_scheduler(decoder), PROMPTS, group_size=4)
    assert (fallback_messages, decoder.graphs.is_enabled, len(decoder.graphs) > 0) == ([], True, True)
    assert_matches_transformers(model, sequences, 1e-3 if dtype == torch.float32 else 0.6)


@pytest.mark.gpu
def test_graphs_survive_weight_update_and_cache_release():
    model = build_lora_model("qwen2")
    decoder = build_decoder(engine := build_engine(model, "cuda"))
    graphs = []
    for _ in range(2):
        sequences = run_requests(build_scheduler(decoder, stop=StopCondition()), PROMPTS)
        assert_matches_transformers(model, sequences, 1e-3)
        graphs.append(list(decoder.graphs._graphs.values()))
        with torch.no_grad():
            for parameter in (*model.parameters(), *engine.model.parameters()):
                parameter.mul_(0.7) if parameter.requires_grad else None
        with torch.inference_mode():
            decoder.release_memory()
            placeholder = [torch.ones(2**12, device="cuda") for _ in range(64)]  # noqa: F841  Takes the freed blocks.
            decoder.load_weights()
    assert graphs[0] == graphs[1] != []


@pytest.mark.gpu
def test_step_that_synchronizes_runs_eagerly():
    model = get_reference_model("qwen2")
    engine = build_engine(model, "cuda")
    engine.model.model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].sum().item() and None)
    decoder = build_decoder(engine)
    assert_matches_transformers(model, run_requests(build_scheduler(decoder), PROMPTS), 1e-3)
    assert not decoder.graphs.is_enabled
    assert torch.randn(2, device="cuda").isfinite().all()  # A corrupted capture would block the generator.
