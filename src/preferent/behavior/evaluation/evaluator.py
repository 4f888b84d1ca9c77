"""`behavior eval`: AlignDiff's matching, switching and covering experiments.

The same strength model labels the data, selects the plans and scores the trials. So each metric in strength
units comes with one in physical units, and the area comes with that of an agent that ignores its targets.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from preferent.behavior.agent import SteerableAgent
from preferent.behavior.attributes import Attribute, EnvPreset, get_env_preset, resolve_attributes
from preferent.behavior.config import EvalConfig
from preferent.behavior.evaluation import plots
from preferent.behavior.evaluation.trials import (
    AttributeCoverage,
    TrialBatch,
    compute_area_scores,
    compute_strength_errors,
    run_trials,
    sample_targets,
)
from preferent.common.statistics import (
    NON_NEGATIVE,
    UNIT_INTERVAL,
    estimate_mean,
    estimate_rank_correlation,
    estimate_rate,
)
from preferent.control.envs.env_factory import EnvFactory, resolve_env_factory
from preferent.distributed.context import DistributedContext
from preferent.errors import ConfigError
from preferent.runs.checkpoint import fingerprint_module
from preferent.runs.run_directory import RunDirectory
from preferent.runs.summary import EvaluationResult, Summary, format_estimate, format_number

# A trial starts at rest, so only the last window under each target is scored.
_WINDOWS_PER_TRIAL = 3
_SWITCHING_TARGET_COUNT, _WINDOWS_PER_SWITCH = 4, 2
_TIMED_PLAN_COUNT = 50


class BehaviorEvaluator:
    """Each experiment adds its metrics to `estimates`, and its episodes to `trials`. Matching comes first."""

    def __init__(
        self,
        agent: SteerableAgent,
        env_factory: EnvFactory,
        seed: int,
        custom_attributes: Sequence[Attribute] = (),
    ) -> None:
        self.agent, self._env_factory, self._seed = agent, env_factory, seed
        preset = get_env_preset(env_factory.get_env_config(), env_factory.observation_spec.dim)
        self._measurable_attributes = {
            attribute.name: attribute
            for attribute in (*preset.attributes, *custom_attributes)
            if attribute.function
        }
        self.estimates: dict[str, tuple[float, float, float]] = {}
        self.trials: dict[str, TrialBatch] = {}
        self.matching_errors = np.zeros(0)  # (trial_count,), in the last window

    def evaluate_matching(self, trial_count: int) -> None:
        """Hold one random target for each trial."""
        targets = sample_targets(self.agent.attributes, trial_count, np.random.default_rng([self._seed, 0]))
        trials, strengths = self._run_experiment("matching", targets[:, None].repeat(_WINDOWS_PER_TRIAL, 1))
        survival_mask = trials.get_survival_mask()
        errors = compute_strength_errors(strengths, trials.targets, survival_mask)
        self.matching_errors = errors[:, -1]
        scores = compute_area_scores(self.matching_errors)
        # The baseline scores each trial against the targets of all the other trials.
        pairwise_errors = compute_strength_errors(
            strengths[:, None, -1], targets[None], survival_mask[:, -1:]
        )
        baseline_scores = (compute_area_scores(pairwise_errors).sum(1) - scores) / max(1, trial_count - 1)
        self.estimates |= {
            "area": estimate_mean(scores, bounds=UNIT_INTERVAL),
            "blind_area": estimate_mean(baseline_scores, bounds=UNIT_INTERVAL),
            "area_gain": estimate_mean(scores - baseline_scores, bounds=(-1, 1)),
            "area_from_rest": estimate_mean(compute_area_scores(errors[:, 0]), bounds=UNIT_INTERVAL),
            "strength_error": estimate_mean(self.matching_errors, bounds=NON_NEGATIVE),
            "fall_rate": estimate_rate(~survival_mask[:, -1]),
        }
        model, last_windows = self.agent.strength_model, trials.get_windows()[:, -1]
        for index, name in enumerate(self.agent.attributes):
            attribute = self._measurable_attributes.get(name)
            valid_mask = survival_mask[:, -1] & ~np.isnan(targets[:, index])
            if attribute and valid_mask.any() and model.physical[0, index].isfinite():
                expected = model.convert_to_physical(targets[valid_mask, index], index)
                actual = attribute.compute_values(last_windows[valid_mask])
                self.estimates[f"{name}_error"] = estimate_mean(abs(actual - expected), bounds=NON_NEGATIVE)

    def evaluate_switching(self, trial_count: int) -> None:
        """Change the targets several times in each trial."""
        rng = np.random.default_rng([self._seed, 1])
        targets = sample_targets(self.agent.attributes, trial_count * _SWITCHING_TARGET_COUNT, rng)
        targets = targets.reshape(trial_count, _SWITCHING_TARGET_COUNT, -1).repeat(_WINDOWS_PER_SWITCH, 1)
        trials, strengths = self._run_experiment("switching", targets)
        survival_mask = trials.get_survival_mask()
        errors = compute_strength_errors(strengths, trials.targets, survival_mask)
        scores = compute_area_scores(errors[:, _WINDOWS_PER_SWITCH - 1 :: _WINDOWS_PER_SWITCH])
        self.estimates["switching_area"] = estimate_mean(scores.mean(1), bounds=UNIT_INTERVAL)
        self.estimates["switching_fall_rate"] = estimate_rate(~survival_mask[:, -1])

    def evaluate_covering(self, trials_per_attribute: int) -> dict[str, AttributeCoverage]:
        """Sweep each attribute from 0 to 1, with the others unconstrained. Return the results by label."""
        attribute_count, sweep = len(self.agent.attributes), np.linspace(0, 1, trials_per_attribute)
        targets = np.full((attribute_count, trials_per_attribute, attribute_count), np.nan, np.float32)
        for index in range(attribute_count):
            targets[index, :, index] = sweep
        targets = targets.reshape(-1, 1, attribute_count).repeat(_WINDOWS_PER_TRIAL, 1)
        trials, strengths = self._run_experiment("covering", targets)
        survival_mask = trials.get_survival_mask()[:, -1]
        coverage_by_label = {}
        for index, name in enumerate(self.agent.attributes):
            rows = slice(index * trials_per_attribute, (index + 1) * trials_per_attribute)
            mask = survival_mask[rows]
            if attribute := self._measurable_attributes.get(name):
                achieved = attribute.compute_values(trials.get_windows()[rows, -1])[mask]
                data_range = self.agent.strength_model.physical[[0, -1], index].cpu().numpy()
                coverage_by_label[name] = AttributeCoverage(sweep[mask], achieved, data_range)
                self.estimates[f"{name}_correlation"] = estimate_rank_correlation(sweep[mask], achieved)
            else:
                coverage = AttributeCoverage(
                    sweep[mask], strengths[rows, -1, index][mask], np.array([0.0, 1.0])
                )
                coverage_by_label[f"strength of {name}"] = coverage
        self.estimates["covering_fall_rate"] = estimate_rate(~survival_mask)
        return coverage_by_label

    def measure_planning_speed(self) -> None:
        """Time plans at batch size 1, on a matching trial. Alternating targets force a plan at each step."""
        trials, durations = self.trials["matching"], []
        self.agent.reset()
        for step in range(self.agent.policy.context_length + _TIMED_PLAN_COUNT):
            observations = trials.observations[:1, step % trials.observations.shape[1]]
            targets = np.full_like(trials.targets[0, :1], 0.6 if step % 2 else 0.4)
            start_time = time.perf_counter()
            self.agent.select_actions(observations, targets)
            durations.append(time.perf_counter() - start_time)
        seconds, low, high = estimate_mean(durations[-_TIMED_PLAN_COUNT:])
        self.estimates["decisions_per_second"] = 1 / seconds, 1 / high, 1 / low if low > 0 else np.inf

    def build_result(self) -> EvaluationResult:
        estimates, trial_count = self.estimates, len(self.matching_errors)
        area, baseline_area = format_estimate(*estimates["area"]), estimates["blind_area"][0]
        reason = (
            f"the area is {area}, against {format_number(baseline_area)} for ignoring the targets, "
            f"a gain of {format_estimate(*estimates['area_gain'])}."
        )
        better = estimates["area_gain"][1] > 0
        for name in self.agent.attributes:
            correlation = estimates.get(f"{name}_correlation")
            if correlation and correlation[1] <= 0:
                caveat = f"the measured {name} is not shown to follow its target"
                better, reason = False, f"{caveat} (correlation {format_estimate(*correlation)}); {reason}"
        notes = [
            f"Only the strength model scores {name}. To also measure it in physical units, give "
            f"`behavior eval` --attributes {name}=FILE.py:FUNCTION."
            for name in self.agent.attributes
            if name not in self._measurable_attributes
        ]
        result = EvaluationResult(better, reason, estimates, {"trials": trial_count, "notes": notes})
        return result.require_sample_size(trial_count, "trial")

    def _run_experiment(self, name: str, targets: np.ndarray) -> tuple[TrialBatch, np.ndarray]:
        """Return the trials, and their windows' strengths, which have the shape of `targets`."""
        seed = self._seed, len(self.trials)
        self.trials[name] = trials = run_trials(
            self.agent, self._env_factory, targets, seed, name.capitalize()
        )
        model = self.agent.strength_model
        return trials, np.stack([model.predict_strengths(clips) for clips in trials.get_windows()])


def evaluate_agent(config: EvalConfig) -> Summary:
    agent, distributed = SteerableAgent.load(config.model, config), DistributedContext()
    distributed.require_single_process("behavior eval")
    env_factory = resolve_env_factory(
        config, config.model, agent.config.env_config, agent.config.observation_spec, agent.config.action_spec
    )
    custom_attributes = resolve_attributes(config.attributes, EnvPreset()) if config.attributes else []
    unknown_names = [
        attribute.name for attribute in custom_attributes if attribute.name not in agent.attributes
    ]
    if unknown_names:
        raise ConfigError(
            f"--attributes names {unknown_names[0]}, and the agent has {', '.join(agent.attributes)}."
        )
    evaluator = BehaviorEvaluator(agent, env_factory, config.seed, custom_attributes)
    run = RunDirectory("behavior eval", config, 0, {"model": fingerprint_module(agent.policy)}, distributed)
    return run.execute(lambda: _run_experiments(evaluator, run, config.trials))


def _run_experiments(evaluator: BehaviorEvaluator, run: RunDirectory, trial_count: int) -> Summary:
    evaluator.evaluate_matching(trial_count)
    evaluator.evaluate_switching(max(1, trial_count // 5))
    coverage_by_label = evaluator.evaluate_covering(max(2, 2 * trial_count // 5))
    evaluator.measure_planning_speed()
    agent = evaluator.agent
    tensors = {
        f"{experiment}/{key}": torch.from_numpy(np.ascontiguousarray(array))
        for experiment, trials in evaluator.trials.items()
        for key, array in trials.to_dict().items()
    }
    run.save_tensors("trials", tensors, {"attributes": agent.attributes, "window": agent.config.window})
    return run.finish(
        evaluator.build_result(),
        media=_write_plots(evaluator, coverage_by_label, run.path),
        ranges={
            label: coverage.to_dict()
            for label, coverage in coverage_by_label.items()
            if len(coverage.achieved)
        },
        planning=agent.policy.planning.to_dict(),
    )


def _write_plots(
    evaluator: BehaviorEvaluator, coverage_by_label: Mapping[str, AttributeCoverage], directory: Path
) -> dict[str, str]:
    """Return each experiment's filename."""
    filenames = {experiment: f"{experiment}.png" for experiment in evaluator.trials}
    plots.plot_matching_curve(evaluator.matching_errors, directory / filenames["matching"])
    model, switching_trials = evaluator.agent.strength_model, evaluator.trials["switching"]
    step_targets = switching_trials.targets[0].repeat(model.config.window, 0)
    plots.plot_strengths_over_time(
        model, step_targets, switching_trials.observations[0], directory / filenames["switching"]
    )
    plots.plot_coverage(coverage_by_label, directory / filenames["covering"])
    return filenames
