"""How much memory this process may use, and has used."""

import sys
from contextlib import suppress
from pathlib import Path

import torch

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def get_capacity_bytes(device: torch.device) -> int:
    """Return a CUDA device's memory, within the limit of `torch.cuda.set_per_process_memory_fraction`."""
    fraction = torch.cuda.get_per_process_memory_fraction(device.index)
    return int(fraction * torch.cuda.mem_get_info(device)[1])


def get_available_bytes(device: torch.device) -> int:
    """Return what this process can still allocate, including blocks that torch's allocator has cached."""
    if device.type == "cpu":
        return _get_available_host_bytes()
    if device.type == "mps":
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)
    unclaimed_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return max(min(get_capacity_bytes(device), unclaimed_bytes) - torch.cuda.memory_allocated(device), 0)


def get_peak_bytes(device: torch.device) -> int:
    """Return this process's peak so far: tensor memory on CUDA, and the resident set size elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _get_available_host_bytes() -> int:
    import psutil

    available_bytes = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # Without a container limit, memory.max is absent or "max".
        limit_bytes = int((_CGROUP_DIRECTORY / "memory.max").read_text())
        statistics = dict(map(str.split, (_CGROUP_DIRECTORY / "memory.stat").read_text().splitlines()))
        available_bytes = min(available_bytes, limit_bytes - int(statistics["anon"]))
    return max(available_bytes, 0)
