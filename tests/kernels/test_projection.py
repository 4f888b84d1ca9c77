from math import prod

import pytest
import torch

from preferent.kernels import linear
from preferent.kernels.gated_mlp import compute_gated_mlp, compute_reference_gated_mlp
from preferent.kernels.projection import (
    Adapter,
    Projection,
    compute_projections,
    compute_reference_projections,
)
from tests.kernels.parity import compute_output_and_gradients, make_random_tensors

RANK = 3
# Each letter is a layer: w for a weight only, b for a bias too, and upper case for an adapter too.
LAYOUTS = ["www", "bbb", "WWW", "BwB", "wbW"]


def make_parameters(shapes, device, is_adjacent):
    """With `is_adjacent`, the values and the zeroed gradients are views of buffers, as in the optimizer."""
    sizes = [prod(shape) for shape in shapes]
    values = 0.3 * make_random_tensors((sum(sizes),), device=device)[0].detach()
    parameters = []
    for shape, value, grad in zip(
        shapes, values.split(sizes), torch.zeros_like(values).split(sizes), strict=True
    ):
        parameters.append(torch.nn.Parameter(value.view(shape) if is_adjacent else value.view(shape).clone()))
        parameters[-1].grad = grad.view(shape) if is_adjacent else None
    return parameters


def make_projections(layout, shapes, device="cpu", is_adjacent=False):
    """Return the projections and their trainable parameters. A layer with an adapter is frozen."""
    all_shapes = [
        *shapes,
        *((out_features,) for out_features, _ in shapes),
        *((RANK, in_features) for _, in_features in shapes),
        *((out_features, RANK) for out_features, _ in shapes),
    ]
    parameters = make_parameters(all_shapes, device, is_adjacent)
    projections, trainable_parameters = [], []
    for index, letter in enumerate(layout):
        weight, bias, down, up = parameters[index :: len(layout)]
        base_parameters = [weight, bias] if letter in "bB" else [weight]
        for parameter in base_parameters:
            parameter.requires_grad_(letter.islower())
        adapter = Adapter(down, up, 0.5 + index) if letter.isupper() else None
        projections.append(Projection(weight, len(weight), bias if letter in "bB" else None, adapter))
        trainable_parameters += [down, up] if adapter else base_parameters
    return projections, trainable_parameters


def assert_accumulates_reference_gradients(compute_output, compute_reference, leaves):
    expected_output, *expected_grads = compute_output_and_gradients(compute_reference(), leaves)
    for _ in range(2):
        output = compute_output()
        output.sin().sum().backward()
    actual = output, *(leaf.grad / 2 for leaf in leaves)
    torch.testing.assert_close(actual, (expected_output, *expected_grads), rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        assert torch.equal(compute_output(), output)


@pytest.mark.parametrize("is_adjacent", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("uses_onednn", [False, True])
def test_projections_match_reference(monkeypatch, layout, is_adjacent, uses_onednn):
    monkeypatch.setattr(linear, "_IS_ONEDNN_FASTER", uses_onednn and linear.supports_prepacking(is_fp32=True))
    monkeypatch.setattr(linear, "_MIN_ONEDNN_MULTIPLICATIONS", 0)
    projections, parameters = make_projections(layout, [(12, 8), (4, 8), (6, 8)], is_adjacent=is_adjacent)
    (inputs,) = make_random_tensors((2, 5, 8))
    assert_accumulates_reference_gradients(
        lambda: torch.cat(compute_projections(inputs, projections), -1),
        lambda: torch.cat(compute_reference_projections(inputs, projections), -1),
        [inputs, *parameters],
    )


@pytest.mark.parametrize(("is_adjacent", "expected_count"), [(False, 9), (True, 3)])
def test_adjacent_weights_take_one_matmul_per_product(is_adjacent, expected_count):
    projections, _ = make_projections("www", [(12, 8), (4, 8), (6, 8)], is_adjacent=is_adjacent)
    (inputs,) = make_random_tensors((5, 8))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.cat(compute_projections(inputs, projections), -1).sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == expected_count


def test_projection_outputs_can_be_updated_in_place():
    projections, _ = make_projections("ww", [(12, 8), (4, 8)])
    (inputs,) = make_random_tensors((5, 8))
    first, _ = compute_projections(inputs, projections)
    first.zero_().sum().backward()
    assert not inputs.grad.any()


@pytest.mark.parametrize(
    ("layout", "activation", "is_adjacent"), [("www", "silu", True), ("BWW", "gelu_tanh", False)]
)
def test_gated_mlp_matches_reference(backend_device, layout, activation, is_adjacent):
    shapes = [(20, 8), (20, 8), (8, 20)]
    (*gate_up, down), parameters = make_projections(layout, shapes, backend_device, is_adjacent)
    (inputs,) = make_random_tensors((2, 3, 8), device=backend_device)
    assert_accumulates_reference_gradients(
        lambda: compute_gated_mlp(inputs, gate_up, down, activation).mul_(0.5),
        lambda: 0.5 * compute_reference_gated_mlp(inputs, gate_up, down, activation),
        [inputs, *parameters],
    )


def test_gated_mlp_saves_only_its_input_and_two_wide_activations():
    (*gate_up, down), _ = make_projections("www", [(20, 8), (20, 8), (8, 20)])
    output = compute_gated_mlp(make_random_tensors((5, 8))[0], gate_up, down, "silu")
    assert sum(tensor.numel() for tensor in output.grad_fn.saved_tensors if tensor is not None) == 5 * (
        8 + 2 * 20
    )


def test_second_backward_pass_through_gated_mlp_raises(backend_device):
    (*gate_up, down), _ = make_projections("www", [(20, 8), (20, 8), (8, 20)], backend_device)
    loss = compute_gated_mlp(
        make_random_tensors((5, 8), device=backend_device)[0], gate_up, down, "silu"
    ).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
