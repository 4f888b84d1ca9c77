"""Peak memory of DPO with LoRA on a 4-bit base (QLoRA), beside TRL's, for a few steps on the same pairs.

    python benchmarks/quantized.py FILE [--steps 3] [--batch 2]

TRL gets the settings that need the least memory: bf16 where the CPU has it, micro-batches of one pair, and
gradient checkpointing. Ours are the defaults. Both peaks cover loading, training and saving the adapter.
"""

import argparse
import json
import sys
import tempfile
import time
from typing import Any

from harness import get_fastest_dtype, report_result, run_worker
from offline import MAX_LENGTH, select_rows

LORA_RANK = 16


def run_preferent(model: str, rows: list[dict[str, Any]], batch: int, out: str) -> float:
    import preferent

    options = {"batch_size": batch, "max_length": MAX_LENGTH, "eval_fraction": 0}
    summary = preferent.dpo(model=model, data=rows, out=out, quantize="4bit", lora_rank=LORA_RANK, **options)
    return summary["train_seconds"]


def run_trl(model: str, rows: list[dict[str, Any]], batch: int, out: str) -> float:
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig

    dtype = get_fastest_dtype()
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    config = trl.DPOConfig(
        output_dir=out,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        num_train_epochs=1,
        max_length=MAX_LENGTH,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=batch,
        gradient_checkpointing=True,
        model_init_kwargs={"dtype": dtype, "quantization_config": quantization},
        save_strategy="no",
        report_to=[],
    )
    adapter = LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.DPOTrainer(
        model=model, args=config, train_dataset=Dataset.from_list(rows), peft_config=adapter
    )
    start_time = time.monotonic()
    trainer.train()
    seconds = time.monotonic() - start_time
    trainer.save_model()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()
    rows, _ = select_rows(options.file, options.model, 0, options.steps * options.batch)
    for side in ("preferent", "TRL"):
        result = run_worker(__file__, side=side, model=options.model, rows=rows, batch=options.batch)
        print(f"{side}: {result['peak_gib']:.2f} GiB, {result['seconds']:.0f} s of training", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        task = json.loads(sys.argv[2])
        run_trainer = run_trl if task.pop("side") == "TRL" else run_preferent
        with tempfile.TemporaryDirectory() as directory:
            report_result(seconds=run_trainer(**task, out=directory))
    else:
        main()
