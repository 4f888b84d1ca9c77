"""The CUDA path, checked against plain transformers and timed beside TRL, on random weights and words.

    python benchmarks/gpu.py [PART ...] [--shapes 0.5B 7B] [--search] [--no-peer] [--profile]
    python benchmarks/gpu.py --shapes tiny    # a dry run, which needs no GPU

Each measurement runs in its own process, after an untimed warm-up, and prints at once. A failure does not
stop the others. TRL needs liger-kernel, and fetches kernels from the Hub unless USE_HUB_KERNELS=0.
"""

import argparse
import gc
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gpu_measurements as measurements
import torch
import transformers
from random_inputs import LENGTHS, save_random_model, save_random_pairs

OFFLINE_METHODS = ("dpo", "reward", "sft")
PARTS = ("values", "tests", *OFFLINE_METHODS, "grpo", "decode", "memory")


class Workload(NamedTuple):
    lora_rank: int
    batch_size: int
    step_count: int
    grpo_prompt_count: int = 16
    new_tokens: int = 256
    memory_limit_gib: int = 24
    quantize: str | None = None


WORKLOADS = {
    "tiny": Workload(4, 4, 2, grpo_prompt_count=2, new_tokens=4),
    "0.5B": Workload(0, 32, 16),
    "7B": Workload(16, 16, 6),
    "8B": Workload(16, 16, 2, memory_limit_gib=8, quantize="4bit"),
}

_LIGER = {"use_liger_kernel": True}
# Wrapped packing has no padding and no mask, so it is TRL's fastest, although rows attend to each other.
_PACKING = _LIGER | {"packing": True, "packing_strategy": "wrapped"}
_CONTINUOUS = _LIGER | {"use_transformers_continuous_batching": True}
# `micro` is the micro-batch size. The first setting is the fastest that --search found.
TRL_SETTINGS: dict[str, dict[str, list[dict[str, Any]]]] = {
    "tiny": {method: [{"micro": 2}] for method in (*OFFLINE_METHODS, "grpo")},
    "0.5B": {
        "dpo": [_LIGER | {"micro": size} for size in (16, 8, 32)],
        "reward": [_LIGER | {"micro": size} for size in (16, 8, 32)],
        "sft": [_PACKING | {"micro": 16}, _LIGER | {"micro": 32}],
        "grpo": [_LIGER | {"micro": 32}, _CONTINUOUS | {"micro": 32}],
    },
    "7B": {
        "dpo": [_LIGER | {"micro": size} for size in (2, 1, 4)],
        "reward": [_LIGER | {"micro": size} for size in (2, 1, 4)],
        "sft": [_PACKING | {"micro": size} for size in (4, 8)],
        "grpo": [_LIGER | {"micro": 8}, _CONTINUOUS | {"micro": 8}],
    },
}


def run_in_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return None after printing any error. Liger patches classes, so processes cannot be reused."""
    with ProcessPoolExecutor(1) as executor:
        try:
            return executor.submit(function, *arguments).result()
        except Exception as error:
            print("".join(traceback.format_exception(error.__cause__ or error))[-2500:], flush=True)
            return None


def measure(
    label: str, function: Callable[..., Any], options: dict[str, Any], warm_up_data: str | None, profile: bool
) -> float:
    start_time = time.monotonic()
    if limit_gib := options.pop("memory_limit_gib", None):
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(limit_gib * 2**30 / total_bytes)
    with redirect_stdout(io.StringIO()):
        if warm_up_data:
            function(**options | {"data": warm_up_data})
        gc.collect()
        if measurements.HAS_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        seconds, note = function(**options)
    peak_gib, elapsed = torch.cuda.max_memory_allocated() / 2**30, time.monotonic() - start_time
    print(f"{label}: {seconds:.2f} s, {peak_gib:.1f} GiB. {note} [{elapsed:.0f} s in all]", flush=True)
    if profile:
        gc.collect()
        with measurements.print_profile():
            function(**options | ({"data": warm_up_data} if warm_up_data else {}))
    return seconds


@dataclass
class Benchmark:
    """The parts for one model shape. `directory` holds the model and the rows."""

    shape: str
    directory: Path
    options: argparse.Namespace

    def run_part(self, part: str) -> None:
        workload, model = WORKLOADS[self.shape], str(self.directory)
        shared = {"model": model, "lora_rank": workload.lora_rank}
        if part == "values":
            run_in_process(measurements.check_values, model, self._save_rows(2))
        elif part == "decode":
            functions = measurements.time_decoding_preferent, measurements.time_decoding_transformers
            self._compare(part, *functions, {"model": model, "new_tokens": workload.new_tokens}, [{}])
        elif part == "grpo":
            shared |= {"batch": workload.grpo_prompt_count, "new_tokens": workload.new_tokens}
            shared["data"] = self._save_rows(3 * workload.grpo_prompt_count)
            functions = measurements.time_grpo_preferent, measurements.time_grpo_trl
            self._compare(part, *functions, shared, TRL_SETTINGS[self.shape][part])
        elif part == "memory" and workload.lora_rank and measurements.HAS_GPU:
            shared |= {"method": "dpo", "batch": workload.batch_size}
            shared |= {"data": self._save_rows(2 * workload.batch_size), "quantize": workload.quantize}
            shared["memory_limit_gib"] = workload.memory_limit_gib
            label = f"{self.shape} dpo within {workload.memory_limit_gib} GiB"
            run_in_process(measure, label, measurements.time_offline_preferent, shared, None, False)
        elif part in OFFLINE_METHODS:
            shared |= {"method": part, "batch": workload.batch_size}
            shared["data"] = self._save_rows(workload.step_count * workload.batch_size)
            functions = measurements.time_offline_preferent, measurements.time_offline_trl
            warm_up_data = self._save_rows(workload.batch_size, seed_offset=1)
            self._compare(part, *functions, shared, TRL_SETTINGS[self.shape][part], warm_up_data)

    def _compare(
        self,
        part: str,
        function: Callable[..., Any],
        peer_function: Callable[..., Any],
        shared: dict[str, Any],
        peer_settings: list[dict[str, Any]],
        warm_up_data: str | None = None,
    ) -> None:
        label = f"{self.shape} {part}"
        seconds = run_in_process(measure, label, function, shared, warm_up_data, self.options.profile)
        setting_count = 0 if self.options.no_peer else None if self.options.search else 1
        peer_seconds = [
            run_in_process(measure, f"  peer {setting}", peer_function, shared | setting, warm_up_data, False)
            for setting in peer_settings[:setting_count]
        ]
        if seconds and any(peer_seconds):
            print(f"{label}: {min(filter(None, peer_seconds)) / seconds:.2f}x the peer", flush=True)

    def _save_rows(self, row_count: int, seed_offset: int = 0) -> str:
        seed = self.options.seed + seed_offset
        path = self.directory / f"{row_count}-rows-{seed}.jsonl"
        return save_random_pairs(path, self.shape, row_count, self.options.lengths, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help=" ".join(PARTS))
    parser.add_argument("--shapes", nargs="+", choices=WORKLOADS, default=["0.5B", "7B"])
    parser.add_argument("--lengths", choices=LENGTHS, default="long")
    parser.add_argument("--seed", type=int, default=0, help="of the rows")
    parser.add_argument("--search", action="store_true", help="try every TRL setting, and keep the fastest")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--start-method", choices=["forkserver", "spawn"], default="forkserver")
    parser.add_argument("--profile", action="store_true", help="print the time of each kernel")
    options = parser.parse_args()
    parts, device = options.parts or PARTS, "cuda" if measurements.HAS_GPU else "cpu"
    device_name = torch.cuda.get_device_name() if measurements.HAS_GPU else "CPU"
    print(f"{device_name}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    # The server imports the libraries once. It must not initialize CUDA, which does not survive a fork.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    multiprocessing.set_start_method(options.start_method)
    multiprocessing.set_forkserver_preload(["gpu_measurements", "transformers.trainer"])
    if "tests" in parts and measurements.HAS_GPU:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short"]
        subprocess.run(command, cwd=Path(__file__).parents[1], env={"CUDA_VISIBLE_DEVICES": "0"} | os.environ)
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as directory:
            run_in_process(save_random_model, Path(directory), shape, device)
            for part in parts:
                Benchmark(shape, Path(directory), options).run_part(part)


if __name__ == "__main__":
    main()
