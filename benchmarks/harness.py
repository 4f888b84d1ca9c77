"""What the benchmarks share: a fresh process for each measurement, and the machine's peak FLOP rate."""

import json
import resource
import subprocess
import sys
import time
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_worker(script: str, **task: Any) -> dict[str, Any]:
    """Run `script --worker TASK`, and return what it passed to `report_result`."""
    start_time = time.monotonic()
    process = subprocess.run(
        [sys.executable, script, "--worker", json.dumps(task)], capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(process.stderr[-3000:])
    return json.loads(process.stdout.splitlines()[-1]) | {"process_seconds": time.monotonic() - start_time}


def report_result(**metrics: Any) -> None:
    print(json.dumps(metrics | {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))


def get_fastest_dtype() -> str:
    """bf16 where the hardware has it. Elsewhere it is emulated, at a tenth of the speed of fp32."""
    from preferent.distributed.runtime import Runtime

    return "bfloat16" if Runtime().device_config.precision == "bf16" else "float32"


def measure_peak_flops() -> float:
    """The best rate of a dense product, now."""
    import torch

    left, right = torch.randn(2, 1024, 1024, dtype=getattr(torch, get_fastest_dtype()))
    seconds = []
    for _ in range(100):
        start_time = time.perf_counter()
        left @ right
        seconds.append(time.perf_counter() - start_time)
    return 2 * 1024**3 / min(seconds)


def build_trl_grpo_config(
    out: str, prompt_count: int, group_size: int, micro: int, dtype: str, **options: Any
) -> Any:
    """TRL's GRPO without gradient checkpointing or a KL penalty. `micro` is completions per micro-batch."""
    import trl

    return trl.GRPOConfig(
        output_dir=out,
        bf16=False,
        num_generations=group_size,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=prompt_count * group_size // micro,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": dtype},
        beta=0,
        save_strategy="no",
        report_to=[],
        **options,
    )
