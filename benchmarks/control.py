"""The control methods' returns, their speed beside the peers, and learning from compared clips.

    taskset -c 0 python benchmarks/control.py RESULTS.jsonl [--only REGEX] [--seeds N] [--limit N]

Each run is a fresh process, and is added to RESULTS, so the same command resumes. It ends
with tables of all that RESULTS holds; `--limit 0` prints only those. `--only` picks runs by a name such as
"sb3 ppo CartPole-v1 100000". The peers need stable-baselines3, sb3-contrib and sbx-rl.

Seconds run from making the environments to the trained agent. They include SBX's compilation, and our
import of EnvPool and saving. Every agent is measured by the same code, on the same 30 episodes.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import control_peers
from harness import report_result, run_worker

EPISODES, FIRST_SEED = 30, 1000  # The defaults were chosen on other seeds.
TEACHERS = ("oracle", "noisy", "mistake", "myopic", "skip", "equal")
COMPARISONS = {
    "ppo CartPole-v1": 100_000,
    "ppo Acrobot-v1": 200_000,
    "ppo Hopper-v5": 250_000,
    "dqn CartPole-v1": 50_000,
    "a2c CartPole-v1": 500_000,
    "trpo CartPole-v1": 100_000,
}
# A run's name is the library (or the teacher), the method, the environment and the steps.
# "matched" is our code with the peer's settings.
RUNS = [
    *(f"ours {method} CliffWalking-v1 200000" for method in ("q_learning", "sarsa")),
    "ours reinforce CartPole-v1 500000",
    "ours dqn Acrobot-v1 100000",
    "ours trpo Acrobot-v1 200000",
    *(f"ours {method} Pendulum-v1 200000" for method in ("trpo", "ppo")),
    *(
        f"{side} {comparison} {steps}"
        for comparison, steps in COMPARISONS.items()
        for side in ("ours", "matched", "sb3")
    ),
    *(
        f"sbx {comparison} {steps}"
        for comparison, steps in COMPARISONS.items()
        if comparison.startswith("ppo")
    ),
    *(f"{teacher} prefs Pendulum-v1 200000" for teacher in TEACHERS),
    "ours ppo Hopper-v5 1000000",
    "oracle prefs Hopper-v5 1000000",
]


def run_preferent(trainer: str, method: str, env: str, steps: int, seed: int) -> tuple[float, Any]:
    sys.modules["jax"] = None  # EnvPool would spend seconds importing what is only there for SBX.
    import preferent
    import preferent.runs.run_directory

    # The report is written after the timed part.
    preferent.runs.run_directory.write_report = lambda *_: None
    options = {"teacher": trainer} if method == "prefs" else {}
    options |= control_peers.convert_zoo_options(method, env) if trainer == "matched" else {}
    with tempfile.TemporaryDirectory() as out:
        start_time = time.time()
        getattr(preferent.control, method)(
            env=env, out=out, max_steps=steps, seed=seed, eval_episodes=1, video=False, **options
        )
        seconds = Path(out, "model/agent.json").stat().st_mtime - start_time
        agent = preferent.control.load(out)
    return seconds, lambda observations: agent.action_spec.to_env(agent.select_actions(observations))


def run_benchmark(name: str, seed: int) -> None:
    from preferent.control.config import EnvConfig
    from preferent.control.envs.env_factory import EnvFactory
    from preferent.control.evaluation import collect_returns

    trainer, method, env, steps = name.split()
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    seconds, act = (control_peers.train if trainer in ("sb3", "sbx") else run_preferent)(
        trainer, method, env, int(steps), seed
    )
    # A value well below 1 means that another process used the core.
    busy = (time.process_time() - start_cpu_time) / (time.monotonic() - start_time)
    env_factory = EnvFactory(EnvConfig(env=env))
    action_scale = 1 if env_factory.action_spec.discrete else env_factory.action_space.high
    returns, *_ = collect_returns(
        env_factory,
        lambda observations: (
            act(observations) if env_factory.action_spec.discrete else act(observations) / action_scale
        ),
        EPISODES,
        seed,
    )
    report_result(name=name, seed=seed, seconds=seconds, busy=busy, mean_return=returns.mean())


def print_table(results: list[dict[str, Any]]) -> None:
    groups = defaultdict(list)
    for result in results:
        groups[result["name"]].append(result)
    seconds = {name: fmean(run["seconds"] for run in runs) for name, runs in groups.items()}
    print(
        "| run | seeds | mean return | worst | best | seconds | times ours | times matched |\n"
        + "|---" * 8
        + "|"
    )
    for name in sorted(groups, key=lambda name: name.split()[1:]):
        returns = [run["mean_return"] for run in groups[name]]
        trainer, comparison = name.split(" ", 1)
        baseline_seconds = [
            seconds.get(f"{side} {comparison}") if trainer in ("sb3", "sbx") else None
            for side in ("ours", "matched")
        ]
        ratios = " | ".join(
            f"{seconds[name] / baseline:.1f}" if baseline else "" for baseline in baseline_seconds
        )
        return_cells = f"{fmean(returns):.1f} | {min(returns):.1f} | {max(returns):.1f}"
        print(f"| {name} | {len(returns)} | {return_cells} | {seconds[name]:.1f} | {ratios} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--seeds", type=int, help="By default five, and three on Hopper.")
    parser.add_argument("--limit", type=int, help="The most runs to add.")
    arguments = parser.parse_args()
    arguments.results.touch()
    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    completed_runs = {(result["name"], result["seed"]) for result in results}
    missing = [
        (name, FIRST_SEED + seed)
        for seed in range(arguments.seeds or 5)
        for name in RUNS
        if re.search(arguments.only, name)
        and (name, FIRST_SEED + seed) not in completed_runs
        and (arguments.seeds or seed < 3 or "Hopper" not in name)
    ]
    for name, seed in missing[: arguments.limit]:
        results.append(run_worker(__file__, name=name, seed=seed))
        with arguments.results.open("a") as file:
            print(json.dumps(results[-1]), file=file)
    print_table(results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        run_benchmark(**json.loads(sys.argv[2]))
    else:
        main()
