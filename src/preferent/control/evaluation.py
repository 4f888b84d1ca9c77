"""Evaluate a policy's true return on new episodes, against baselines that need no training.

Evaluation always uses the Gymnasium backend, and every policy gets the same episode seeds.
"""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from preferent.common import statistics
from preferent.control.envs.backends import derive_episode_seed
from preferent.control.envs.env_factory import EnvFactory
from preferent.control.envs.vector_env import EVALUATION_STREAM, Policy, VectorEnv
from preferent.control.envs.video import PREVIEW_SIZE, VideoRecorder
from preferent.errors import UserError
from preferent.runs.held_out import HeldOutResults, HeldOutRow
from preferent.runs.summary import EvaluationResult, format_estimate, format_number

_MAX_ENVS = 32
_REPORT_VIDEO_SECONDS = 6
_BASELINE_DESCRIPTIONS = {"random": "random actions", "untrained": "the untrained agent"}


class EpisodeOutcomes(NamedTuple):
    """Each array has the shape (episode_count,). The returns are undiscounted."""

    returns: np.ndarray
    lengths: np.ndarray
    seeds: np.ndarray


def collect_returns(
    env_factory: EnvFactory, policy: Policy, episode_count: int, seed: int
) -> EpisodeOutcomes:
    outcomes: list[tuple[float, int, int]] = []
    with closing(
        VectorEnv(env_factory, min(episode_count, _MAX_ENVS), (seed, EVALUATION_STREAM))
    ) as vector_env:
        vector_env.reset()
        while len(outcomes) < episode_count:
            episodes = vector_env.collect_episodes(policy)
            outcomes += [(episode.rewards.sum(), len(episode.rewards), episode.seed) for episode in episodes]
            vector_env.finished_episodes.clear()
    return EpisodeOutcomes(*np.array(outcomes[:episode_count], float).T)


def evaluate_policy(
    env_factory: EnvFactory,
    policy: Policy,
    episode_count: int,
    seed: int,
    untrained_policy: Policy | None = None,
) -> EvaluationResult:
    """The verdict is "Better" if `policy` beats both random actions and `untrained_policy`.

    An untrained policy outputs nearly constant actions, and either baseline can be the stronger one.
    """
    rng = np.random.default_rng([seed, EVALUATION_STREAM])
    baselines: dict[str, Policy] = {
        "random": lambda observations: env_factory.action_spec.sample_uniform(len(observations), rng)
    }
    if untrained_policy:
        baselines["untrained"] = untrained_policy
    returns, lengths, seeds = collect_returns(env_factory, policy, episode_count, seed)
    baseline_returns = {
        name: collect_returns(env_factory, baseline, episode_count, seed).returns
        for name, baseline in baselines.items()
    }
    gains = {
        name: statistics.estimate_mean_gain(returns, values) for name, values in baseline_returns.items()
    }
    strongest_baseline = min(gains, key=lambda name: gains[name].low)
    estimates: dict[str, tuple[float, float, float]] = {
        "mean_return": statistics.estimate_bounded_mean(returns),
        **{
            f"{name}_return": statistics.estimate_bounded_mean(values)
            for name, values in baseline_returns.items()
        },
        "return_gain": gains[strongest_baseline],
        "episode_length": statistics.estimate_mean(lengths, bounds=(1, env_factory.max_episode_steps)),
    }
    returns_before, baseline_name = (
        baseline_returns[strongest_baseline],
        _BASELINE_DESCRIPTIONS[strongest_baseline],
    )
    reason = (
        f"the mean return is {format_estimate(*estimates['mean_return'])}, against "
        f"{format_number(returns_before.mean())} for {baseline_name}, "
        f"a gain of {format_estimate(*estimates['return_gain'])}."
    )
    rows = [
        HeldOutRow(f"{episode_seed:.0f}", f"{episode_seed:.0f}", value, value - before)
        for episode_seed, value, before in np.stack([seeds, returns, returns_before], 1).tolist()
    ]
    conditions = {
        "env": env_factory.spec.id
        if isinstance(env_factory.source, str) and env_factory.spec
        else env_factory.name,
        "env_options": env_factory.options,
        "max_episode_steps": env_factory.max_episode_steps,
    }
    held_out = HeldOutResults("mean_return", f"return gain over {baseline_name}", rows, conditions)
    details = {"episodes": episode_count, "notes": _build_notes(env_factory, returns, lengths)}
    result = EvaluationResult(gains[strongest_baseline].low > 0, reason, estimates, details, held_out)
    return result.require_sample_size(episode_count, "episode")


def record_report_video(
    env_factory: EnvFactory, act: Callable[[Any], Any], seed: int, path: Path, result: EvaluationResult
) -> None:
    """Add a video of the first evaluation episode to `result`, or a note on why there is none."""
    try:
        recorder = VideoRecorder(env_factory, PREVIEW_SIZE)
    except UserError as error:
        result.details["notes"].append(f"The report has no video. {error}")
        return
    with closing(recorder):
        episode_seed = derive_episode_seed((seed, EVALUATION_STREAM), 0, 0)
        length = round(_REPORT_VIDEO_SECONDS * recorder.steps_per_second)
        recorder.write_video(recorder.render_episode(episode_seed, act, length=length), path)
    result.details["media"] = {"first evaluation episode": path.name}


def _build_notes(env_factory: EnvFactory, returns: np.ndarray, lengths: np.ndarray) -> list[str]:
    notes = []
    threshold = env_factory.spec.reward_threshold if env_factory.spec else None
    if threshold is not None and returns.mean() < threshold:
        notes.append(f"The mean return is below {threshold:g}, at which {env_factory.name} counts as solved.")
    truncated_count = int((lengths >= env_factory.max_episode_steps).sum())
    if env_factory.uses_default_time_limit and truncated_count:
        notes.append(
            f"{env_factory.name} declares no time limit, and {truncated_count} of {len(lengths)} episodes "
            f"were truncated at {env_factory.max_episode_steps:,} steps. --max-episode-steps sets the limit."
        )
    return notes
