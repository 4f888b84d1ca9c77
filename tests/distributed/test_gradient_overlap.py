from unittest.mock import patch

import torch
from torch import nn

from preferent.distributed.runtime import Runtime
from preferent.optim import gradient_buffer
from preferent.optim.mixed_precision_adamw import MixedPrecisionAdamW
from tests import launched

LAYER_COUNT = 4
# For each step and rank: the number of backward passes, and the one that is announced as the last.
STEPS = [[(2, 2), (1, 1)], [(1, 1), (0, 0)], [(10, 10), (1, 3)], [(3, 1), (2, 2)], [(1, 1), (1, 1)]]


def check_reduced_gradients(precision):
    runtime = Runtime(precision)
    layers = nn.ParameterDict({str(index): torch.ones(2, 2) for index in range(LAYER_COUNT)})
    optimizer = MixedPrecisionAdamW(
        dict(layers.named_parameters()), runtime.device_config, runtime.distributed
    )
    launch_counts = []  # Of all-reduces, when a backward pass reaches the first layer

    with patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as all_reduce:
        for step, plans in enumerate(STEPS, 1):
            all_reduce.reset_mock()
            pass_count, announced_pass = plans[runtime.distributed.rank]
            for pass_number in range(1, pass_count + 1):
                outputs = [torch.ones(2, 2)]
                for layer in layers.values():
                    outputs.append(outputs[-1] * layer)
                outputs[1].register_hook(lambda _: launch_counts.append(all_reduce.call_count))
                optimizer.backward(outputs[-1].sum(), is_last=pass_number == announced_pass)
            optimizer.reduce_gradients()
            assert optimizer.compute_grad_norm() == 4 * sum(count for count, _ in plans)
            optimizer.step(step, lr=0, weight_decay=0, grad_clip_divisor=1)
    assert launch_counts[STEPS[0][runtime.distributed.rank][0] - 1] == LAYER_COUNT - 1


def test_all_reduce_overlaps_last_backward_pass_and_survives_wrong_announcement(tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_buffer, "MIN_BUCKET_SIZE", 4)
    launched.call_on_two_ranks(lambda: [check_reduced_gradients(name) for name in ("fp32", "bf16")], tmp_path)
