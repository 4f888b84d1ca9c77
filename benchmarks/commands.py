"""Every command, whole, on a small input and on one ten times as large, from the shell and from Python.

    python benchmarks/commands.py DATA DIRECTORY [--only REGEX]
    python benchmarks/commands.py DATA DIRECTORY --only "^dpo, 3" --baseline CHECKOUT [--repeats N]

A time covers loading, evaluation, checkpoints and the report, and in the shell also start-up. Python's calls
share one process, whose imports are not timed. Results are added to DIRECTORY/times.jsonl, so the command
resumes. Some cases read what an earlier one wrote.

With --baseline, the shell command on the small input alternates between another checkout and this one.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any

from harness import MODEL

import preferent
from preferent.common.config import format_cli_flag
from preferent.data.label_store.annotator_session import AnnotatorSession
from preferent.data.label_store.records import Question
from preferent.data.label_store.store import LabelStore
from preferent.data.reader import read_dataset
from preferent.data.writer import serialize_example

CHECKOUT = Path(__file__).parents[1]
SCALES = (1, 10)
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FILES = {
    "chat": "hh-rlhf/helpful-base-test.jsonl.gz",
    "long prompts": "tldr-comparisons/batch18.json",
    "long completions": "openai-preference-format/validation.jsonl",
    "rated": "llama-factory/kto_en_demo.json",
    "sums": "gsm8k/train.jsonl",
}
PRELOADED_COMMANDS = ("ppo", "dpo", "align", "control.ppo", "behavior.train", "image.pretrain")


def iterate_cases(data: Path, directory: Path, scale: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, the command and its options. A name's last word says what the scale multiplies."""

    def write_first_rows(kind: str, count: int) -> Path:
        if not (path := directory / f"{kind}-{count * scale}.jsonl").exists():
            examples = islice(read_dataset(data / FILES[kind]), count * scale)
            path.write_text(
                "".join(json.dumps(row) + "\n" for example in examples for row in serialize_example(example))
            )
        return path

    def write_label_store(count: int) -> Path:
        if not (path := directory / f"chat-{count * scale}.labels").exists():
            with LabelStore(path) as store:
                examples = enumerate(read_dataset(write_first_rows("chat", count)))
                store.add_questions(
                    Question(str(index), example.prompt, example.completions) for index, example in examples
                )
                for session in (AnnotatorSession(store, "script 1"), AnnotatorSession(store, "script 2")):
                    for question_id in range(1, store.get_progress().question_count + 1):
                        session.submit_vote(f"{session.name} {question_id}", question_id, [1, 0])
        return path

    def get_earlier_output(name: str) -> Path:
        return get_output_path(directory, name, 1, "python")

    yield "data check, 200 rows", "data.check", {"data": write_first_rows("chat", 200), "model": MODEL}
    yield "data convert, 200 rows", "data.convert", {"data": write_first_rows("chat", 200)}
    for command in ("status", "export"):
        yield f"labels {command}, 200 pairs", f"labels.{command}", {"store": write_label_store(200)}
    chat = {"model": MODEL, "data": write_first_rows("chat", 3), "eval_fraction": 0.25}
    for command in ("sft", "reward", "dpo"):
        yield f"{command}, 3 rows", command, chat
    rated = {
        "data": write_first_rows("rated", 2),
        "max_length": 384,
        "eval_fraction": 0 if scale == 1 else 0.1,
    }
    yield "kto, 2 rows", "kto", chat | rated
    yield "dpo with LoRA, 3 rows", "dpo", chat | {"lora_rank": 16}
    yield (
        "dpo on the 360M model, 1 row",
        "dpo",
        chat
        | {
            "model": MODEL.replace("135M", "360M"),
            "data": write_first_rows("chat", 1),
            "eval_fraction": 0 if scale == 1 else 0.2,
        },
    )
    for kind in ("long prompts", "long completions"):
        yield f"dpo on {kind}, 1 row", "dpo", chat | {"data": write_first_rows(kind, 1), "eval_fraction": 0}
    yield (
        "score, 4 rows",
        "score",
        {"model": get_earlier_output("reward, 3 rows"), "data": write_first_rows("chat", 4)},
    )
    yield "judge, 1 row", "judge", {"model": MODEL, "data": write_first_rows("chat", 1)}
    math_options = {"model": MODEL, "data": write_first_rows("sums", 2), "max_new_tokens": 16}
    yield "sample, 2 prompts", "sample", math_options
    yield (
        "eval, 2 prompts",
        "eval",
        math_options | {"baseline": get_earlier_output("sft, 3 rows"), "judge": CLASSIFIER},
    )
    online = math_options | {"reward": CLASSIFIER, "batch_size": 1, "group_size": 4, "eval_fraction": 0}
    for command in ("grpo", "ppo", "reinforce"):
        yield f"{command}, 1 step", command, online | {"max_steps": scale}
    yield "grpo, groups of 4", "grpo", online | {"max_steps": 1, "group_size": 4 * scale}
    yield "grpo, completions of 16 tokens", "grpo", online | {"max_steps": 1, "max_new_tokens": 16 * scale}
    recipe = {
        "model": MODEL,
        "prompts": str(write_first_rows("sums", 3)),
        "judge": CLASSIFIER,
        "max_new_tokens": 16,
    }
    recipe["eval_fraction"] = 0.34
    path = directory / f"recipe-{scale}.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in recipe.items()))
    yield "align, 3 prompts", "align", {"recipe": path}

    for command in ("q_learning", "sarsa", "dqn", "reinforce", "a2c", "trpo", "ppo", "prefs"):
        env = "FrozenLake-v1" if command in ("q_learning", "sarsa") else "MountainCar-v0"
        labels = {"labels": 20 * scale} if command == "prefs" else {}
        yield (
            f"control {command}, 10,000 steps",
            f"control.{command}",
            labels
            | {
                "env": env,
                "max_steps": 10_000 * scale,
            },
        )
    agent = {"model": get_earlier_output("control ppo, 10,000 steps")}
    yield "report, 2 runs", "report", {"runs": [agent["model"]] * 2 * scale}
    yield "control eval, 100 episodes", "control.eval", agent | {"episodes": 100 * scale}
    yield "control play, 1 episode", "control.play", agent | {"episodes": scale}

    steps = {"env": "HalfCheetah-v5", "max_steps": 8192 * scale, "data_steps": 20_000 * scale}
    yield "behavior collect, 28,000 steps", "behavior.collect", steps
    training_options = {"data": get_earlier_output("behavior collect, 28,000 steps"), "max_steps": 20 * scale}
    yield "behavior strength, 20 steps", "behavior.strength", training_options
    yield (
        "behavior train, 20 steps",
        "behavior.train",
        training_options | {"strength": get_earlier_output("behavior strength, 20 steps")},
    )
    agent = {"model": get_earlier_output("behavior train, 20 steps")}
    yield "behavior eval, 10 trials", "behavior.eval", agent | {"trials": 10 * scale}
    yield "behavior play, 10 steps", "behavior.play", agent | {"steps": 10 * scale}

    yield "image pretrain, 12 steps", "image.pretrain", {"max_steps": 12 * scale}
    base = get_earlier_output("image pretrain, 12 steps")
    task = {"model": base, "data": base / "prompts.jsonl", "reward": base / "clip"}
    yield "image sample, 336 images", "image.sample", task | {"count": 2 * scale}
    ranked = {"data": get_earlier_output("image sample, 336 images") / "samples.jsonl"}
    yield (
        "image reward, 100 steps",
        "image.reward",
        ranked | {"model": base / "clip", "max_steps": 100 * scale},
    )
    for command in ("rwr", "ddpo", "dpok", "dpo"):
        data_options = ranked if command == "dpo" else {}
        yield f"image {command}, 2 steps", f"image.{command}", task | data_options | {"max_steps": 2 * scale}


def get_output_path(directory: Path, name: str, scale: int, interface: str) -> Path:
    suffixes = {".mp4": r"\w+ play", ".jsonl": "data|labels|score|judge|sample", ".html": "report"}
    suffix = next((suffix for suffix, start in suffixes.items() if re.match(start, name)), "")
    return directory / f"{interface}-{scale}" / (re.sub(r"\W+", "-", name) + suffix)


def time_command(interface: str, command: str, options: dict[str, Any], checkout: Path = CHECKOUT) -> float:
    """Replace the output that `options` name. The shell runs the sources of `checkout`."""
    options = dict(options)
    if command in ("data.check", "labels.status"):
        del options["out"]
    else:
        (out := options["out"]).parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(out) if out.is_dir() else out.unlink()
    runs = [str(run) for run in options.pop("runs", ())]
    words = runs + [word for name, value in options.items() for word in (format_cli_flag(name), str(value))]
    start_time = time.monotonic()
    if interface == "shell":
        line = [sys.executable, "-m", "preferent", *command.replace("_", "-").split("."), *words]
        environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL, env=environment)
    else:
        attrgetter(command)(preferent)(*runs, **options)
    return time.monotonic() - start_time


def compare_with_baseline(arguments: argparse.Namespace) -> None:
    print("| command | baseline | this checkout | ratio |\n" + "|---" * 4 + "|")
    for name, command, options in iterate_cases(arguments.data, arguments.directory, 1):
        if re.search(arguments.only, name):
            options = options | {"out": get_output_path(arguments.directory, name, 1, "shell")}
            durations = [
                [time_command("shell", command, options, path) for path in (arguments.baseline, CHECKOUT)]
                for _ in range(arguments.repeats)
            ]
            baseline_seconds, seconds = map(median, zip(*durations, strict=True))
            print(f"| {name} | {baseline_seconds:.1f} | {seconds:.1f} | {seconds / baseline_seconds:.2f} |")


def time_all_cases(arguments: argparse.Namespace) -> None:
    (log := arguments.directory / "times.jsonl").touch()
    times = {
        (name, interface, scale): duration
        for name, interface, scale, duration in map(json.loads, log.read_text().splitlines())
    }
    for name in PRELOADED_COMMANDS:
        attrgetter(name)(preferent).import_function()
    for sizes in zip(
        *(iterate_cases(arguments.data, arguments.directory, scale) for scale in SCALES), strict=True
    ):
        for interface, (scale, (name, command, options)) in product(
            ("python", "shell"), zip(SCALES, sizes, strict=True)
        ):
            if re.search(arguments.only, name) and (name, interface, scale) not in times:
                out = get_output_path(arguments.directory, name, scale, interface)
                duration = time_command(interface, command, options | {"out": out})
                times[name, interface, scale] = duration
                with log.open("a") as file:
                    print(json.dumps([name, interface, scale, duration]), file=file)
                if out.is_dir() and (interface, scale) != ("python", 1):
                    shutil.rmtree(out)
                for checkpoint in list(out.rglob("checkpoint.safetensors")):
                    checkpoint.unlink()  # Together they would fill a small disk.
    print("| command, small input | shell | Python | ten times: shell | Python |\n" + "|---" * 5 + "|")
    for name in dict.fromkeys(name for name, _, _ in times):
        cells = (
            times.get((name, interface, scale), float("nan"))
            for scale in SCALES
            for interface in ("shell", "python")
        )
        print(f"| {name} | " + " | ".join(f"{cell:.1f}" for cell in cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    if arguments.baseline and not (arguments.baseline / "src" / "preferent").is_dir():
        parser.error(f"--baseline {arguments.baseline} is not a checkout of preferent.")
    (compare_with_baseline if arguments.baseline else time_all_cases)(arguments)


if __name__ == "__main__":
    main()
