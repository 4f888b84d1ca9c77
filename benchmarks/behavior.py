"""Collect data and train a steerable agent, beside the baselines, with default settings.

    python benchmarks/behavior.py DIRECTORY [--env Hopper-v5] [--parts chain baselines ablation robustness]
    python benchmarks/behavior.py DIRECTORY --env HalfCheetah-v5 --policies DATA/mujoco-policies

With --policies, the data comes from those of rl-trained-agents, and not from `behavior collect`. Finished
runs in DIRECTORY are not repeated. Noisy data has random actions written down for a fraction of its episodes.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import minari
import numpy as np
from safetensors.numpy import load_file

from preferent import behavior
from preferent.behavior.data import trajectory_dataset
from preferent.control.config import EnvConfig
from preferent.control.envs.env_factory import EnvFactory
from preferent.control.envs.vector_env import Episode, VectorEnv

SEED = 2  # The defaults were chosen on seeds 0 and 1.
EPISODES, STEPS_PER_EPISODE, MEAN_STEPS_PER_POLICY, ACTION_NOISE = 1000, 250, 150, 0.05
ROBUSTNESS_STEPS = 2500  # Five planners at the default would take an hour.
REPORTED_METRICS = ("area", "fall_rate", "correlation", "error", "decisions_per_second")


def compute_pretrained_actions(
    weights: dict[str, np.ndarray], metadata: dict[str, Any], observations: np.ndarray
) -> np.ndarray:
    if "obs_mean" in weights:
        observations = ((observations - weights["obs_mean"]) / np.sqrt(weights["obs_var"] + 1e-8)).clip(
            -10, 10
        )
    for layer in ("l0", "l1", "l2"):
        observations = observations @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        if layer != "l2":
            observations = np.tanh(observations) if metadata["activation"] == "tanh" else observations.clip(0)
    return np.tanh(observations) if metadata["output"] == "tanh" else observations.clip(-1, 1)


def collect_pretrained_episodes(env_factory: EnvFactory, directory: Path) -> Iterator[Episode]:
    """The policies alternate, with action noise, so that the data has transitions between gaits."""
    policies = [
        partial(compute_pretrained_actions, load_file(directory / metadata["file"]), metadata)
        for metadata in json.loads((directory / "index.json").read_bytes())
        if env_factory.name.startswith(metadata["env"]) and not metadata["time_feature"]
    ]
    rng = np.random.default_rng(SEED)
    policy_indices = rng.integers(len(policies), size=EPISODES)

    def act(observations: np.ndarray) -> np.ndarray:
        changing = rng.random(EPISODES) < 1 / MEAN_STEPS_PER_POLICY
        policy_indices[changing] = rng.integers(len(policies), size=changing.sum())
        actions = rng.normal(0, ACTION_NOISE, (EPISODES, env_factory.action_spec.size)).astype(np.float32)
        for policy_index, policy in enumerate(policies):
            actions[policy_indices == policy_index] += policy(observations[policy_indices == policy_index])
        return actions

    with closing(VectorEnv(env_factory, EPISODES, (SEED,))) as vector_env:
        vector_env.reset()
        yield from vector_env.collect_episodes(act)


def corrupt_episodes(env_factory: EnvFactory, data: Path, fraction: float) -> Iterator[Episode]:
    rng = np.random.default_rng(SEED)
    for episode in minari.MinariDataset(data / "data"):
        recorded_actions = env_factory.action_spec.from_env(episode.actions)
        actions = (
            env_factory.action_spec.sample_uniform(len(recorded_actions), rng)
            if rng.random() < fraction
            else recorded_actions
        )
        yield Episode(episode.observations, actions, episode.rewards, bool(episode.terminations[-1]), 0, 0)


def save_dataset(directory: Path, env_factory: EnvFactory, episodes: Iterator[Episode]) -> Path:
    if not (directory / "data").exists():
        directory.mkdir(parents=True, exist_ok=True)
        trajectory_dataset.write_dataset(directory, env_factory, episodes)
    return directory


def run_command(command: str, out: Path, **options: Any) -> Path:
    start_time, finished = time.monotonic(), (out / "summary.json").exists()
    results = getattr(behavior, command)(out=out, seed=SEED, **options).format_metrics()
    metric_lines = [
        f"{name} {text}"
        for name, text in results.items()
        if any(part in name.replace(" ", "_") for part in REPORTED_METRICS)
    ]
    print(
        out.name,
        "finished earlier" if finished else f"{time.monotonic() - start_time:.0f} s",
        *metric_lines,
        sep="; ",
        flush=True,
    )
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--env", default="Hopper-v5")
    parser.add_argument("--policies", type=Path)
    parser.add_argument("--parts", nargs="+", default=["chain"])
    arguments = parser.parse_args()
    directory, env_factory = (
        arguments.directory,
        EnvFactory(EnvConfig(env=arguments.env, max_episode_steps=arguments.policies and STEPS_PER_EPISODE)),
    )
    if arguments.policies:
        data = save_dataset(
            directory / "data", env_factory, collect_pretrained_episodes(env_factory, arguments.policies)
        )
    else:
        data = run_command("collect", directory / "data", env=arguments.env)
    strength = run_command("strength", directory / "strength", data=data)

    def train_and_evaluate(name: str, **options: Any) -> None:
        model = run_command("train", directory / name, **{"data": data, "strength": strength} | options)
        run_command("eval", directory / f"{name}-eval", model=model)

    if "chain" in arguments.parts:
        train_and_evaluate("aligndiff")
    for method in ("gc", "sm", "tdl") if "baselines" in arguments.parts else ():
        train_and_evaluate(method, method=method)
    if "ablation" in arguments.parts:
        run_command("eval", directory / "one-candidate-eval", model=directory / "aligndiff", candidates=1)
    if "robustness" in arguments.parts:
        train_briefly = partial(train_and_evaluate, max_steps=ROBUSTNESS_STEPS)
        train_briefly("clean")
        for fraction in (0.2, 0.5):
            train_briefly(
                f"noise-{fraction}",
                data=save_dataset(
                    directory / f"data-{fraction}", env_factory, corrupt_episodes(env_factory, data, fraction)
                ),
            )
        for labels in (2000, 500):
            train_briefly(
                f"labels-{labels}",
                strength=run_command("strength", directory / f"strength-{labels}", data=data, labels=labels),
            )


if __name__ == "__main__":
    main()
