"""`control prefs`: PPO on a reward model that is trained concurrently, on preferences between segments.

Christiano et al. remove early termination from each environment, since any positive reward would teach an
agent to survive. Here a terminated episode enters an absorbing state whose reward is learned too. That works
in any environment, and makes the optimal policy invariant to a constant offset in the learned reward.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from math import log1p
from typing import ClassVar

import numpy as np

from preferent.annotation.guidelines import read_guidelines
from preferent.common import statistics
from preferent.common.arithmetic import ceil_div
from preferent.control.agent import Agent
from preferent.control.algorithms.ppo import PPO
from preferent.control.config import PrefsConfig
from preferent.control.envs.vector_env import Transitions
from preferent.control.preference.human_teacher import serve_human_teacher
from preferent.control.preference.reward_ensemble import RewardEnsemble
from preferent.control.preference.segment_buffer import SegmentBatch, SegmentBuffer
from preferent.control.preference.teachers import ScriptedTeacher, Teacher
from preferent.control.state import StateDict, prefix_keys
from preferent.control.training_loop import Metrics
from preferent.runs.run_directory import RunDirectory
from preferent.runs.summary import EvaluationResult, Summary, format_estimate

# The query schedule. The initial fraction precedes the first policy update. The rest follow at a rate that
# decays by a factor of 1 + _QUERY_RATE_DECAY, until the run's progress is _LAST_QUERY_PROGRESS.
_INITIAL_QUERY_FRACTION = 0.25
_QUERY_RATE_DECAY = 4
_LAST_QUERY_PROGRESS = 0.8
# The untrained policy collects the first segments for at most this fraction of the run.
_MAX_WARMUP_PROGRESS = 0.05
_QUERY_BATCH_COUNT = 35
_CANDIDATES_PER_QUERY = 10
_REWARD_UPDATES_PER_LABEL = 2
_MIN_REWARD_UPDATES = 40
POLL_INTERVAL_SECONDS = 0.2


class PreferencePPO(PPO[PrefsConfig]):
    """The agent never observes the environment's reward.

    Attributes:
        pairs: The queried segments, of shape (labels, 2). The first `query_count` are filled.
        preferences: The teacher's label for each pair, or NaN.
        fitted_preferences: `preferences` as of the last update of the reward ensemble.
    """

    command = "prefs"
    defaults: ClassVar = PPO.defaults | {"max_steps": 400_000}

    def __init__(self, config: PrefsConfig) -> None:
        self._has_human_teacher = config.teacher == "human"
        if self._has_human_teacher:
            if config.simulator == "envpool":
                config.raise_invalid_option(
                    "simulator", "gymnasium for --teacher human, whose clips are replayed from their seeds"
                )
            config = replace(config, simulator="gymnasium")
            read_guidelines(config.guidelines)  # Raises before the run directory is created.
        super().__init__(config)
        env_factory = self.env_factory
        self.teacher: Teacher = ScriptedTeacher(config.teacher)  # `train` installs a human teacher.
        self.segment_length = min(config.clip_length, env_factory.max_episode_steps)
        self.segment_buffer = SegmentBuffer(
            env_factory, self.segment_length, is_replayable=self._has_human_teacher
        )
        self.pairs = SegmentBatch.make_zeros(
            env_factory, (config.labels, 2), self.segment_length, is_replayable=self._has_human_teacher
        )
        self.reward_ensemble = RewardEnsemble(
            env_factory.observation_spec, env_factory.action_spec, config.labels, config.seed
        )
        self.preferences = np.full(config.labels, np.nan, np.float32)
        self.fitted_preferences = self.preferences.copy()
        self._query_count, self._reward_loss = np.zeros(1, np.int64), np.zeros(1)
        self._query_batch_size = ceil_div(config.labels, _QUERY_BATCH_COUNT)

    @property
    def query_count(self) -> int:
        return int(self._query_count[0])

    def train(self, run: RunDirectory) -> None:
        if not self._has_human_teacher:
            super().train(run)
            return
        with serve_human_teacher(run.path, self.env_factory, self.segment_length, self.config) as teacher:
            self.teacher = teacher
            super().train(run)

    def on_round_start(self, should_stop: Callable[[], bool]) -> None:
        """Issue the scheduled queries, block while too many are pending, and update the reward ensemble."""
        for pair in self.teacher.recover_queries(self.query_count):
            self._add_pair(pair)
        while not should_stop():
            pending_count = self.teacher.poll_preferences(self.preferences)
            due_count = self._count_scheduled_queries() - self.query_count
            if due_count > 0 and pending_count < 2 * self._query_batch_size:
                self._query_teacher(min(due_count, self._query_batch_size), should_stop)
            elif due_count > 0 or pending_count > self._get_max_pending_queries():
                self.teacher.report_waiting()
                time.sleep(POLL_INTERVAL_SECONDS)
            else:
                self._update_reward_ensemble(
                    min_changed_labels=self._query_batch_size if pending_count else 1
                )
                return

    def train_iteration(self) -> Metrics:
        lr, rollout = self.get_learning_rate(), self.collect_rollout()
        for episode in self.vector_env.finished_episodes:
            self.segment_buffer.add_episode(episode, self.rng)
        label_count = int(np.isfinite(self.fitted_preferences).sum())
        if label_count == 0:
            return {}
        metrics = self.update_networks(self.prepare_batch(self.relabel_rewards(rollout)), lr)
        return metrics | {"labels": label_count, "reward_loss": self._reward_loss.item()}

    def relabel_rewards(self, rollout: Transitions) -> Transitions:
        """Replace the true rewards by learned ones. A terminal step also gets the absorbing state's value."""
        rewards, absorbing_reward = self.reward_ensemble.predict_rewards(rollout)
        absorbing_value = absorbing_reward * self.gamma / (1 - self.gamma)
        return rollout._replace(rewards=rewards + rollout.terminated * absorbing_value)

    def evaluate_agent(self, run: RunDirectory, saved_agent: Agent) -> EvaluationResult:
        """A return can rise by chance, so "Better" also requires out-of-bag label accuracy above 0.5."""
        result = super().evaluate_agent(run, saved_agent)
        labels = self.fitted_preferences[np.isfinite(self.fitted_preferences)]
        result.details["labels"] = {
            "asked": self.query_count,
            "answered": len(labels),
            "ties": int((labels == 0.5).sum()),
        }
        if self.query_count < self.config.labels:
            result.details["notes"].append(
                f"Only {self.query_count} of {self.config.labels} pairs were queried, since clips come from "
                "finished episodes. Give a larger --max-steps."
            )
        if self._has_human_teacher:
            result.details["notes"].append(
                "The return is from the environment's reward. If the annotators preferred other behavior, "
                "assess the agent by its video."
            )
        scores = self.reward_ensemble.score_out_of_bag(self.pairs, self.fitted_preferences)
        if not len(scores):
            return replace(result, better=False, reason=f"too few labels have a winner; {result.reason}")
        result.estimates["label_accuracy"] = accuracy = statistics.estimate_rate(scores)
        if accuracy.low > 0.5:
            return result
        caveat = (
            f"the reward model's held-out label accuracy is {format_estimate(*accuracy)}, which may be chance"
        )
        return replace(result, better=False, reason=f"{caveat}; {result.reason}")

    def state_dict(self) -> StateDict:
        return (
            super().state_dict()
            | prefix_keys("pool", self.segment_buffer.state_dict())
            | prefix_keys("pairs", self.pairs.to_dict())
            | prefix_keys("ensemble", self.reward_ensemble.state_dict())
            | {
                "reward_loss": self._reward_loss,
                "asked": self._query_count,
                "preferences": self.preferences,
                "fitted": self.fitted_preferences,
            }
        )

    def _count_scheduled_queries(self) -> int:
        """Return how many queries should have been issued by now, in whole batches."""
        total_count, segment_count = self.config.labels, len(self.segment_buffer.segments)
        is_warmup_complete = (
            self.segment_buffer.is_full
            or segment_count >= 2 * _INITIAL_QUERY_FRACTION * total_count
            or self.progress >= _MAX_WARMUP_PROGRESS
        )
        if segment_count < 2 or not is_warmup_complete:
            return 0
        schedule_progress = log1p(_QUERY_RATE_DECAY * self.progress / _LAST_QUERY_PROGRESS) / log1p(
            _QUERY_RATE_DECAY
        )
        fraction = _INITIAL_QUERY_FRACTION + (1 - _INITIAL_QUERY_FRACTION) * schedule_progress
        if fraction >= 1:
            return total_count
        return max(1, int(fraction * total_count) // self._query_batch_size) * self._query_batch_size

    def _get_max_pending_queries(self) -> int:
        """Return the number of unlabeled queries above which training pauses."""
        if self.progress >= _LAST_QUERY_PROGRESS:
            return 0
        return min(2 * self._query_batch_size, self.query_count // 2)

    def _query_teacher(self, count: int, should_stop: Callable[[], bool]) -> None:
        rng = np.random.default_rng([self.config.seed, self.query_count, 0, 2])
        segments = self.segment_buffer.segments
        first_indices = rng.integers(len(segments), size=_CANDIDATES_PER_QUERY * count)
        second_indices = (first_indices + rng.integers(1, len(segments), size=len(first_indices))) % len(
            segments
        )
        candidate_pairs = np.stack([first_indices, second_indices], 1)
        for indices in self.reward_ensemble.select_by_disagreement(segments, candidate_pairs, count):
            pair = segments[indices]
            self.preferences[self.query_count] = self.teacher.query_preference(
                self.query_count, pair, segments, rng
            )
            self._add_pair(pair)
            if self._has_human_teacher and should_stop():
                return  # Rendering the remaining pairs could take a minute.

    def _add_pair(self, pair: SegmentBatch) -> None:
        self.pairs[self.query_count] = pair
        self.reward_ensemble.encoder.update(np.concatenate(pair.observations))
        self._query_count += 1

    def _update_reward_ensemble(self, min_changed_labels: int) -> None:
        changed_count = int((~np.isclose(self.preferences, self.fitted_preferences, equal_nan=True)).sum())
        if changed_count < min_changed_labels:
            return
        rng = np.random.default_rng([self.config.seed, self.query_count, 0, 3])
        update_count = max(_MIN_REWARD_UPDATES, _REWARD_UPDATES_PER_LABEL * changed_count)
        self.fitted_preferences[:] = self.preferences
        self._reward_loss[0] = self.reward_ensemble.fit(
            self.pairs[: self.query_count], self.fitted_preferences[: self.query_count], update_count, rng
        )


def prefs(config: PrefsConfig) -> Summary:
    return PreferencePPO(config).execute()
