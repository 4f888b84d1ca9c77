"""Each step's speed and memory metrics: tokens per second, model FLOPs utilization (MFU) and peak memory."""

import time
from functools import cache
from typing import NamedTuple

import torch

from preferent.distributed.memory import get_peak_bytes
from preferent.distributed.runtime import Runtime

# NVIDIA's dense bf16 peaks in TFLOP/s, by the words of the device's name. The first match applies.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989,
    "B200": 2250, "A100": 312, "L40S": 362, "L4": 121, "A10": 125,
}  # fmt: skip
_PROBE_SIZE, _PROBE_REPEATS = 4096, 8


class Workload(NamedTuple):
    """What all ranks together train on in one step. `flops` excludes recomputation and generation."""

    token_count: int
    flops: float


class ThroughputMeter:
    """A step lasts from one call of `measure_step` to the next, so it includes rollouts and checkpoints."""

    def __init__(self, runtime: Runtime) -> None:
        self._distributed, device_config = runtime.distributed, runtime.device_config
        self._peak_flops = None
        if device_config.device.type == "cuda":
            self._peak_flops = get_peak_flops(device_config.device, device_config.dtype)
        self._start_time = time.perf_counter()

    def measure_step(self, workload: Workload | None) -> dict[str, float]:
        """Every rank must call it."""
        end_time = time.perf_counter()
        seconds, self._start_time = end_time - self._start_time, end_time
        metrics = {}
        if workload:
            metrics["tokens_per_second"] = workload.token_count / seconds
            if self._peak_flops:
                metrics["mfu"] = workload.flops / (seconds * self._peak_flops * self._distributed.world_size)
        peak_bytes = self._distributed.all_reduce_max(get_peak_bytes(self._distributed.device))
        return metrics | {"peak_memory_gib": peak_bytes / 2**30}


@cache
def get_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the published dense peak of a CUDA device, or else the measured rate of a large matmul."""
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    published = (tflops for name, tflops in _PEAK_TFLOPS.items() if words >= set(name.split()))
    if dtype == torch.bfloat16 and (tflops := next(published, None)):
        return tflops * 1e12
    matrix = torch.ones(_PROBE_SIZE, _PROBE_SIZE, dtype=dtype, device=device)
    durations = []
    for _ in range(_PROBE_REPEATS):
        torch.cuda.synchronize(device)
        start_time = time.perf_counter()
        matrix @ matrix
        torch.cuda.synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return 2 * _PROBE_SIZE**3 / min(durations)
