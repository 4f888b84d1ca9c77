"""Train one of the agent examples, and measure it before and after GRPO.

    python benchmarks/agent_examples.py calculator|guessing_game OUT [--sft-only] [--set KEY=VALUE ...]

`--set` overrides options of the GRPO stage. Repeating the command resumes it. `--seed` selects the data and
the samples, so that options can be chosen on one seed and reported on another.
"""

import argparse
import json
import runpy
import tomllib
from pathlib import Path
from typing import Any

from harness import MODEL

import preferent
from preferent.common.config import parse_key_values
from preferent.common.statistics import estimate_rate
from preferent.runs.summary import format_estimate

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
EPISODE_OPTIONS = ("tools", "environment", "reward", "max_turns", "max_new_tokens")
INVALID_CALL_ERRORS = ("The tool call could not be parsed", "There is no tool", "Invalid arguments")


def read_options(example: str, stage: str, directory: Path) -> dict[str, Any]:
    """Return the options in the example's file, with its data in `directory`."""
    text = (EXAMPLES / f"{example}-{stage}.toml").read_text()
    text = text.replace(f'"data/{example}', f'"{directory.as_posix()}/data')
    return tomllib.loads(text.replace('"examples/', f'"{EXAMPLES.as_posix()}/'))


def train_call_format(example: str, directory: Path, model: str, seed: int, **overrides: Any) -> Any:
    """Write the example's data, and run its SFT stage into `directory`/sft."""
    runpy.run_path(str(EXAMPLES / f"{example}.py"))["write_data"](directory / "data", seed)
    options = read_options(example, "sft", directory) | {"model": model, "seed": seed} | overrides
    return preferent.sft(out=directory / "sft", **options)


def measure_samples(label: str, path: Path, **options: Any) -> None:
    """Print the success rate on the test rows and, with tools, the share of well-formed calls."""
    if not path.exists():
        preferent.sample(out=path, **options)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    line = f"{label}: success {format_estimate(*estimate_rate([row['scores'][0] >= 1 for row in rows]))}"
    if "tools" in rows[0]:
        episodes = [row["responses"][0] for row in rows]
        # Every episode must start with a call, so an answer without one counts as a malformed call.
        is_well_formed = [
            "tool_calls" in messages[0]
            and not any(error in message["content"] for message in messages for error in INVALID_CALL_ERRORS)
            for messages in episodes
        ]
        line += (
            f", episodes whose calls are all well-formed {format_estimate(*estimate_rate(is_well_formed))}"
        )
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=["calculator", "guessing_game"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sft-only", action="store_true")
    parser.add_argument("--set", nargs="*", default=[])
    arguments = parser.parse_args()
    example, directory = arguments.example, arguments.out.resolve()

    sft = train_call_format(example, directory, arguments.model, arguments.seed)
    print(f"SFT: {sft['steps']} steps in {sft['train_seconds']:.0f} s", flush=True)
    options = read_options(example, "grpo", directory) | {"seed": arguments.seed}
    options |= parse_key_values("set", arguments.set)
    sampling = {name: options[name] for name in (*EPISODE_OPTIONS, "seed") if name in options}
    sampling["data"] = options["eval_data"]
    if "environment" in sampling:
        del sampling["reward"]  # Only the environment's own reward defines a win.
    measure_samples("SFT, sampled", directory / "sft-sampled.jsonl", model=directory / "sft", **sampling)
    if arguments.sft_only:
        return

    summary = preferent.grpo(model=directory / "sft", out=directory / "grpo", **options)
    print(f"GRPO: {summary['steps']} steps in {summary['train_seconds']:.0f} s")
    print(*summary.format_result_lines(), sep="\n", flush=True)
    sampling["temperature"] = 0
    for stage in ("sft", "grpo"):
        measure_samples(
            f"{stage.upper()}, greedy",
            directory / f"{stage}-greedy.jsonl",
            model=directory / stage,
            **sampling,
        )
    if "tools" in sampling:
        del sampling["tools"], sampling["max_turns"]
        sampling["max_new_tokens"] = 256  # Enough for a step-by-step calculation.
        for name, model in (("initial", arguments.model), ("grpo", directory / "grpo")):
            path = directory / f"{name}-without-tool.jsonl"
            measure_samples(f"{name} model without the tool, greedy", path, model=model, **sampling)


if __name__ == "__main__":
    main()
