import pytest
import torch

from preferent.kernels import adamw
from preferent.kernels.adamw import AdamWSettings, AdamWState, reconstruct_fp32, store_fp32


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)],
)
def test_clipped_updates_match_torch_adamw(backend_device, monkeypatch, dtype, grad_dtype):
    monkeypatch.setattr(adamw, "_CPU_CHUNK_SIZE", 1024)
    generator = torch.Generator().manual_seed(0)
    expected = torch.nn.Parameter(torch.randn(2531, generator=generator) * torch.logspace(-6, 0, 2531))
    reference_optimizer = torch.optim.AdamW([expected], lr=1e-4, weight_decay=0.1, foreach=False)
    # The last value is outside the update.
    weight, grad, exp_avg, exp_avg_sq, remainder = (
        torch.zeros(2532, dtype=tensor_dtype, device=backend_device)
        for tensor_dtype in (dtype, grad_dtype, torch.float32, torch.float32, torch.int16)
    )
    weight[-1] = grad[-1] = 3
    state = AdamWState(weight, None if dtype == torch.float32 else remainder, grad, exp_avg, exp_avg_sq)
    state = state.select(slice(2531))
    store_fp32(expected.detach().to(backend_device, copy=True), state.weight, state.remainder)

    for step in (1, 2, 3):
        state.grad.copy_(torch.randn(2531, generator=generator) * (torch.arange(2531) % 7 > 0))
        expected.grad = state.grad.to("cpu", torch.float32) / step
        reference_optimizer.step()
        adamw.apply_adamw_update(state, AdamWSettings(step, 1e-4, 0.1, grad_clip_divisor=step))
        assert not state.grad.any()

    actual = reconstruct_fp32(state.weight, state.remainder).cpu()
    torch.testing.assert_close(actual, expected.detach(), rtol=4e-7, atol=2e-9)
    assert (state.weight.cpu().float() - actual).abs().equal((actual.to(dtype).float() - actual).abs())
    assert (weight[-1], grad[-1], exp_avg[-1]) == (3, 3, 0)
