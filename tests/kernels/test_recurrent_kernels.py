"""Convolutions and scans on random forests equal their token-by-token definitions."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from preferent.kernels import chunked_scan, fla_scan, scan_step
from preferent.kernels.causal_convolution import compute_tree_convolution, step_convolution
from preferent.kernels.linear_attention import (
    ScanInputs,
    compute_reference_scan,
    compute_tree_scan,
)
from preferent.kernels.scan_step import ScanStepper
from preferent.kernels.tree_layout import TreeLayout
from tests.host_sync import forbid_host_sync

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sample_forest(seed, token_count=40):
    """Chains that start at random earlier tokens, so that forks nest and fall anywhere in a chunk."""
    rng = np.random.default_rng(seed)
    parents = np.arange(token_count) - 1
    for index in np.flatnonzero(rng.random(token_count) < [0.0, 0.1, 0.2, 0.7][seed % 4]):
        parents[index] = rng.integers(-1, index) if rng.random() < 0.8 else -1
    return parents


def list_path(parents, index):
    return [] if index < 0 else [*list_path(parents, parents[index]), index]


def sample_scan_inputs(token_count, is_delta_rule, device="cpu", key_dim=5, value_dim=3):
    torch.manual_seed(0)
    query, key = torch.randn(2, token_count, 2, key_dim)
    # The heads range from no decay to a decay that underflows within two tokens.
    log_decay = -torch.rand(token_count, 4) * torch.tensor([0.0, 0.1, 2.0, 80.0])
    tensors = query, key, torch.randn(token_count, 4, value_dim), log_decay, torch.rand(token_count, 4)
    return ScanInputs(*(tensor.to(device).requires_grad_() for tensor in tensors), is_delta_rule)


def select_tokens(inputs, indices):
    return ScanInputs(*(tensor[indices] for tensor in inputs[:5]), inputs.is_delta_rule)


def append_gradients(outputs, inputs):
    weights = torch.linspace(-1, 2, outputs.numel(), device=outputs.device).view(outputs.shape)
    return outputs, *torch.autograd.grad((outputs * weights.sin()).sum(), inputs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_delta_rule", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_tree_scan_matches_reference_in_values_states_and_gradients(seed, is_delta_rule, device, monkeypatch):
    for name in ("_CPU_CHUNK_SIZE", "_ACCELERATOR_CHUNK_SIZE"):
        monkeypatch.setattr(chunked_scan, name, 4 + seed // 4 * 12)
    parents, inputs = sample_forest(seed), sample_scan_inputs(40, is_delta_rule, device)
    final_indices = np.random.default_rng(seed).integers(0, 40, seed % 3 * 4)
    expected, states = compute_reference_scan(inputs, parents.tolist())
    layout = TreeLayout(parents, torch.device(device), final_indices)
    actual, final_states = compute_tree_scan(inputs, layout, None)
    assert_close(final_states, states[final_indices])
    assert_close(append_gradients(actual, inputs[:5]), append_gradients(expected, inputs[:5]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel_size", [1, 2, 4])
@pytest.mark.parametrize("seed", range(4))
def test_tree_convolution_matches_conv1d_on_each_path(seed, kernel_size, device):
    torch.manual_seed(seed)
    parents = sample_forest(seed)
    tensors = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ((40, 6), (6, kernel_size), 6)
    ]
    inputs, weight, bias = tensors
    paths = [F.pad(inputs[list_path(parents, index)].T, (kernel_size - 1, 0)) for index in range(40)]
    windows = torch.stack([path[:, -kernel_size:] for path in paths])
    expected = F.conv1d(windows, weight[:, None], bias, groups=6)[..., 0]
    layout = TreeLayout(parents, torch.device(device), np.arange(40))
    actual, final_states = compute_tree_convolution(inputs, weight, bias, layout, None)
    assert_close(final_states, windows[:, :, 1:].mT)
    assert_close(append_gradients(actual, tensors), append_gradients(expected, tensors))


@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_tree_scan_continues_from_initial_states(is_delta_rule):
    inputs = sample_scan_inputs(100, is_delta_rule)
    parents = np.arange(100) - 1
    parents[[20, 60, 70]] = 4, -1, 40
    outputs, states = compute_reference_scan(inputs, parents.tolist())
    initial_states = torch.stack([states[9], states[4], 0 * states[0]]).detach()
    layout = TreeLayout(np.maximum(parents[10:] - 10, -1), CPU)
    actual, _ = compute_tree_scan(select_tokens(inputs, slice(10, None)), layout, initial_states)
    for actual_tensor, expected_tensor in zip(
        append_gradients(actual, inputs[:5])[1:], append_gradients(outputs[10:], inputs[:5])[1:], strict=True
    ):
        assert_close(actual_tensor[10:], expected_tensor[10:])
    assert_close(actual, outputs[10:])


@pytest.mark.parametrize("is_delta_rule", [True, False])
@torch.no_grad()
def test_scan_steps_match_reference_and_update_only_their_rows(is_delta_rule, backend_device, monkeypatch):
    monkeypatch.setattr(scan_step, "_MAX_PENDING_STEPS", 3)
    device = backend_device
    rows_by_step = [[5, 1]] * 4 + [[1], [2, 5]]
    parents, last_tokens = [], {}
    for row in np.concatenate(rows_by_step).tolist():
        parents.append(last_tokens.get(row, -1))
        last_tokens[row] = len(parents) - 1
    inputs = sample_scan_inputs(
        len(parents), is_delta_rule, device, key_dim=24, value_dim=12 if device == "cpu" else 40
    )
    outputs, token_states = compute_reference_scan(inputs, parents)
    states, expected_states = torch.zeros(2, 7, *inputs.state_shape, device=device)
    stepper = ScanStepper(states)
    tokens_by_step = torch.arange(len(parents), device=device).split(list(map(len, rows_by_step)))
    for tokens, rows in zip(tokens_by_step, rows_by_step, strict=True):
        actual = stepper.step(select_tokens(inputs, tokens), torch.tensor(rows, device=device))
        assert_close(actual, outputs[tokens])
    stepper.flush()
    expected_states[list(last_tokens)] = token_states[list(last_tokens.values())]
    assert_close(states, expected_states)


@pytest.mark.parametrize("has_bias", [True, False])
def test_convolution_step_matches_conv1d(backend_device, has_bias):
    device = backend_device
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 6, 7), (6, 4), 6))
    bias = bias if has_bias else None
    states, rows = torch.zeros(4, 3, 6, device=device), torch.tensor([2, 0], device=device)
    outputs = [step_convolution(column, weight, bias, states, rows) for column in inputs.unbind(2)]
    assert_close(torch.stack(outputs, 2), F.conv1d(F.pad(inputs, (3, 0)), weight[:, None], bias, groups=6))
    assert not states[[1, 3]].any()


def run_varlen_stub(q, k, v, g, initial_state, output_final_state, cu_seqlens, beta=None, **options):
    """The interface of flash-linear-attention's kernels, on transformers' reference implementations."""
    outputs, states = [], []
    for index, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        state = None if initial_state is None else initial_state[index : index + 1]
        query, key, value, log_decay = (tensor[:, start:stop] for tensor in (q, k, v, g))
        if beta is None:
            assert options["scale"] == 1
            # With A = -1, the step size is -g. Dividing the values by it leaves plain gated linear attention.
            step_size = -log_decay
            output, state = mamba2_chunk_scan(
                value / step_size[..., None],
                step_size,
                -torch.ones(v.shape[2]),
                key,
                query,
                chunk_size=16,
                initial_states=None if state is None else state.mT,
                return_final_states=True,
            )
            state = state.mT
        else:
            output, state = torch_chunk_gated_delta_rule(
                query,
                key,
                value,
                log_decay,
                beta[:, start:stop],
                initial_state=state,
                output_final_state=True,
                use_qk_l2norm_in_kernel=options["use_qk_l2norm_in_kernel"],
            )
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None


@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_fla_scan_forks_states_between_variable_length_calls(is_delta_rule, monkeypatch):
    kernels = SimpleNamespace(chunk_gated_delta_rule=run_varlen_stub, chunk_simple_gla=run_varlen_stub)
    for name in ("fla.ops.gated_delta_rule", "fla.ops.simple_gla"):
        monkeypatch.setitem(sys.modules, name, kernels)
    parents, inputs = sample_forest(2), sample_scan_inputs(40, is_delta_rule)
    inputs = inputs._replace(log_decay=inputs.log_decay.clamp(-3, -0.1))
    expected, states = compute_reference_scan(inputs, parents.tolist())
    final_indices = np.array([39, 7, 7])
    actual, final_states = fla_scan.compute_fla_scan(*inputs, TreeLayout(parents, CPU, final_indices), None)
    assert_close(final_states, states[final_indices])
    assert_close(append_gradients(actual, inputs[:5]), append_gradients(expected, inputs[:5]))


@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_tree_scan_falls_back_if_fla_fails(is_delta_rule, monkeypatch, fallback_messages):
    monkeypatch.setattr("preferent.kernels.linear_attention.supports_fla_scan", lambda _: True)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    parents, inputs = sample_forest(1), sample_scan_inputs(40, is_delta_rule)
    actual, _ = compute_tree_scan(inputs, TreeLayout(parents, CPU), None)
    assert_close(actual, compute_reference_scan(inputs, parents.tolist())[0])
    assert len(fallback_messages) == 1
    assert "flash-linear-attention: ModuleNotFoundError" in fallback_messages[0]


def test_bf16_training_pass_never_waits_for_the_device():
    with forbid_host_sync(uses_triton=False):
        layout = TreeLayout(sample_forest(2), torch.device("meta"), np.array([3, 39]))
        inputs, weight, gates = (
            torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
            for shape in ((40, 48), (48, 4), (40, 2))
        )
        convolved, _ = compute_tree_convolution(inputs, weight, None, layout, None)
        query, key, value = convolved.view(40, 3, 2, 8).unbind(1)
        outputs, _ = compute_tree_scan(ScanInputs(query, key, value, gates, gates, True), layout, None)
        outputs.sum().backward()
    assert inputs.grad.dtype == weight.grad.dtype == torch.bfloat16
