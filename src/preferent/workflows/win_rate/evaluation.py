"""`eval`: a model's raw and length-controlled win rate over a baseline, and both harmless rates."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from itertools import chain, compress, count
from pathlib import Path
from typing import Any

import numpy as np

from preferent.common import atomic_io, statistics
from preferent.common.formatting import format_count
from preferent.common.statistics import Estimate
from preferent.data.dataset import ExampleDataset
from preferent.data.duplicates import DuplicateIndex
from preferent.data.reader import parse_columns, read_dataset
from preferent.data.records import Example
from preferent.distributed.runtime import Runtime
from preferent.errors import JudgeError
from preferent.objectives.preference import compute_win_score
from preferent.rewards.completion_group import CompletionGroup
from preferent.rewards.episode import Episode
from preferent.runs.run_directory import RunDirectory
from preferent.runs.stored_config import RUN_FORMAT_VERSION, inherit_version_1_defaults, read_stored_config
from preferent.runs.summary import EvaluationResult, Summary, describe_small_sample, format_estimate
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.tokenized_dataset import extract_prompt
from preferent.text.data.trained_prompts import load_trained_prompts
from preferent.text.evaluation import agent_metrics
from preferent.text.evaluation.degeneration import check_degenerate_text, find_degenerate, list_completions
from preferent.text.evaluation.held_out_rows import record_win_results
from preferent.text.evaluation.policy_comparison import describe_images
from preferent.text.judges.prompt_templates import format_as_plain_text
from preferent.text.judges.response_cache import make_cache_key
from preferent.text.modeling import provenance
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.rollout.episode_metrics import compute_successes
from preferent.text.rollout.reward_logging import serialize_score
from preferent.text.rollout.toolset import load_toolset
from preferent.text.rollout.trajectory import Trajectory
from preferent.text.sample import CompletionGenerator
from preferent.workflows.config import EvalConfig
from preferent.workflows.win_rate.comparators import ComparisonResult, RewardComparator, build_comparator

# The options that name the two models, in the order of a pair's completions.
_SIDES = ("model", "baseline")
_REPORT_EXAMPLE_COUNT = 12
_WINNER_BY_SCORE = {1.0: "after", 0.5: "tie", 0.0: "before"}


class WinRateEvaluator:
    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._runtime = Runtime(config.precision)
        self._distributed = self._runtime.distributed
        self._micro_batcher = MicroBatcher(self._runtime, config.token_budget)
        stored_config = read_stored_config(config.out) or {}
        format_version = stored_config.get("format_version", RUN_FORMAT_VERSION)
        self._dataset = read_dataset(
            config.data, parse_columns(config.columns), prompts_only=True, format_version=format_version
        )
        self._toolset = toolset = load_toolset(config)
        self._notes: list[str] = []
        self._is_contaminated = False
        if toolset:
            self._dataset = toolset.prepare_dataset(self._dataset)
        if format_version > 1:
            self._exclude_trained_prompts()
        # Some templates print the date, and both sides must see the same one after a resume.
        today = self._distributed.broadcast_object(date.today().isoformat())
        self._pinned = {"template_date": today} | stored_config.get("pinned", {})
        template_date = date.fromisoformat(self._pinned["template_date"])
        self._generators = {
            side: CompletionGenerator(
                getattr(config, side), config, self._dataset, "eval", template_date, toolset
            )
            for side in _SIDES
        }
        self._comparator = build_comparator(config, self._micro_batcher, toolset)
        # A reward function may read the environment instances, which are not stored.
        self._scores_while_sampling = bool(
            toolset and toolset.has_environment and not self._comparator.is_learned
        )
        self._notes += dict.fromkeys(
            note for generator in self._generators.values() for note in generator.notes
        )
        self._notes += self._comparator.validate(self._dataset)
        feedback_sources = provenance.load_feedback_sources(self._generators["model"].source)
        self._was_trained_against_judge = (
            provenance.hash_source_name(self._comparator.name) in feedback_sources
        )

    def execute(self) -> Summary:
        template_fingerprints = [generator.renderer.fingerprint for generator in self._generators.values()]
        fingerprints = {side: generator.source.fingerprint for side, generator in self._generators.items()}
        fingerprints |= {
            "data": self._dataset.fingerprint,
            "judge": self._comparator.fingerprint,
            "chat_template": make_cache_key(*template_fingerprints),
        }
        code_fingerprint = self._comparator.code_fingerprint
        result_fingerprints = {"judge": code_fingerprint} if code_fingerprint else {}
        if self._toolset:
            fingerprints |= self._toolset.fingerprints
            result_fingerprints["tools"] = self._toolset.code_fingerprint
        run = RunDirectory(
            "eval",
            self._config,
            total_steps=1,
            fingerprints=fingerprints,
            distributed=self._distributed,
            result_fingerprints=result_fingerprints,
            pinned=self._pinned,
        )
        return run.execute(lambda: self._complete_run(run))

    def _complete_run(self, run: RunDirectory) -> Summary:
        pairs, stored_scores = self._build_pairs(run.path)
        if self._scores_while_sampling and isinstance(self._comparator, RewardComparator):
            comparison = self._comparator.compare_scores(pairs, stored_scores)
        else:
            comparison = self._comparator.compare_pairs(pairs)
        unlabeled_count = np.isnan(comparison.win_probabilities).sum()
        if unlabeled_count == len(pairs):
            raise JudgeError("No pair received a label. Check that --judge suits --data.")
        if unlabeled_count and not comparison.notes:
            self._notes.append(
                f"{unlabeled_count:,} of {len(pairs):,} pairs have no label, and are excluded."
            )
        if self._distributed.is_main:
            rows = self._iterate_comparison_rows(pairs, comparison.win_probabilities)
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            atomic_io.write_text(run.path / "comparisons.jsonl", text)
        return run.finish(
            self._evaluate_comparison(pairs, comparison),
            steps=0,
            processes=self._distributed.world_size,
            train_seconds=0.0,
            judge=self._comparator.name,
            trained_against_judge=self._was_trained_against_judge,
            data={
                "held_out": len(pairs),
                "held_out_fingerprint": make_cache_key(
                    self._dataset.fingerprint, self._comparator.fingerprint
                ),
            },
            notes=self._notes + comparison.notes,
        )

    def _exclude_trained_prompts(self) -> None:
        """Drop the prompts that either model was trained on. If that is all, flag the data instead."""
        config, dataset = self._config, self._dataset
        sources = [resolve_source(getattr(config, side), config.trust_remote_code) for side in _SIDES]
        if (trained_prompts := load_trained_prompts(*sources)) is None:
            return
        prompts = (Example(extract_prompt(example), task_key=example.task_key) for example in dataset)
        is_trained = DuplicateIndex(prompts).match_prompts(trained_prompts.contains)
        self._is_contaminated = bool(is_trained.all())
        if self._is_contaminated or not is_trained.any():
            return
        self._notes.append(
            f"{is_trained.sum():,} of {len(is_trained):,} prompts are excluded: "
            "--model or --baseline was trained on them."
        )
        subset = ExampleDataset(
            dataset.name, dataset.layout, dataset.kind, has_display_order=dataset.has_display_order
        )
        subset.row_count, subset.drop_counts = dataset.row_count, dataset.drop_counts
        task_keys = []
        for example in compress(dataset, ~is_trained):
            subset.append(example)
            task_keys.append(example.task_key)
        self._dataset = subset.map_examples(
            lambda example, index: replace(example, task_key=task_keys[index])
        )

    def _build_pairs(self, run_directory: Path) -> tuple[list[CompletionGroup], np.ndarray]:
        """Also return the scores that were stored while sampling, (pair_count, 2), or NaN."""
        model_records, baseline_records = (
            self._load_or_sample_completions(side, run_directory) for side in _SIDES
        )
        pairs, scores = [], []
        for index in sorted(model_records.keys() & baseline_records.keys()):
            example = self._dataset[index]
            example = replace(example, prompt=extract_prompt(example))
            for records in zip(model_records[index], baseline_records[index], strict=True):
                pairs.append(_deserialize_pair(example, records))
                scores.append([record.get("score") for record in records])
        return pairs, np.array(scores, float)

    def _load_or_sample_completions(self, side: str, run_directory: Path) -> dict[int, list[dict[str, Any]]]:
        """Return the stored completions of one side, by example index."""
        path = run_directory / f"answers-{side}.jsonl"
        code_field = {}
        if self._toolset:
            judge_code = self._comparator.code_fingerprint if self._scores_while_sampling else None
            code_field = {"code": make_cache_key(self._toolset.code_fingerprint, judge_code)}
            if self._distributed.is_main:
                _remove_if_stale(path, code_field["code"])
        if not self._distributed.broadcast_object(path.exists()):
            example_indices = self._generators[side].tokenized.example_indices
            rows = (
                {"row": index, "answers": records} | code_field
                for index, records in zip(example_indices, self._sample_records(side), strict=True)
            )
            self._micro_batcher.write_rows(path, rows)
        records_by_index = {
            row["row"]: row["answers"] for row in map(json.loads, path.read_bytes().splitlines())
        }
        truncated_fraction = np.mean(
            [record["cut"] for records in records_by_index.values() for record in records]
        )
        if truncated_fraction > 0.5:
            self._notes.append(
                f"{truncated_fraction:.0%} of the {side}'s completions were truncated at --max-new-tokens."
            )
        return records_by_index

    def _sample_records(self, side: str) -> Iterator[list[dict[str, Any]]]:
        """With one sampling seed for both sides, the smallest shift in the policy could win every pair."""
        seed = self._config.seed
        for groups in self._generators[side].iterate_groups(
            self._runtime,
            [seed, _SIDES.index(side) + 1],
            environment_seed=[seed],
            allow_failed_calls=side == "baseline",
        ):
            records = [list(map(_serialize_trajectory, group.trajectories)) for group in groups]
            if self._scores_while_sampling and isinstance(self._comparator, RewardComparator):
                scores = self._comparator.reward([group.completion_group for group in groups])
                for record, score in zip(chain.from_iterable(records), scores.ravel(), strict=True):
                    record["score"] = serialize_score(score)
            yield from records

    def _iterate_comparison_rows(
        self, pairs: list[CompletionGroup], win_probabilities: np.ndarray
    ) -> Iterator[dict[str, Any]]:
        for pair, probability in zip(pairs, win_probabilities.tolist(), strict=True):
            if np.isnan(probability):
                continue
            is_model_chosen = probability >= 0.5
            example = pair.select([0, 1] if is_model_chosen else [1, 0]).to_example()
            chosen, rejected = example.completions
            optional_columns = {"cut": list(example.truncated), "tools": example.tools}
            yield {
                "prompt": example.prompt,
                "chosen": chosen,
                "rejected": rejected,
                "preference": max(probability, 1 - probability),
                "labeller": self._comparator.name,
                "chosen_from": "model" if is_model_chosen else "baseline",
            } | {name: value for name, value in optional_columns.items() if value}

    def _evaluate_comparison(
        self, pairs: list[CompletionGroup], comparison: ComparisonResult
    ) -> EvaluationResult:
        prompt_keys = DuplicateIndex(
            Example(pair.example.prompt, task_key=pair.example.task_key) for pair in pairs
        ).compute_prompt_keys()
        win_scores = compute_win_score(comparison.win_probabilities - 0.5)
        is_labeled = ~np.isnan(comparison.win_probabilities)
        lengths = np.array([[len(text.strip()) for text in pair.texts] for pair in pairs])  # (pair_count, 2)
        estimates = _estimate_win_rates(win_scores[is_labeled], lengths[is_labeled], prompt_keys[is_labeled])
        estimates |= _estimate_side_metrics(lengths, comparison.harmlessness, prompt_keys)
        is_better, reason = self._decide_verdict(estimates, prompt_keys[is_labeled], comparison.caveat)
        group_size = self._config.group_size
        examples = _build_report_examples(pairs[::group_size], win_scores[::group_size])
        result = EvaluationResult(
            is_better, reason, dict(estimates | comparison.bias_metrics), {"examples": examples}
        )
        if self._toolset:
            self._add_agent_results(result, pairs, comparison.scores, prompt_keys)
        result.held_out = record_win_results(self._dataset, pairs, comparison.win_probabilities, prompt_keys)
        if self._is_contaminated:
            result.details["contaminated"] = True
        is_degenerate, is_baseline_degenerate = (
            find_degenerate([list_completions(pair)[column] for pair in pairs], prompt_keys)
            for column in range(len(_SIDES))
        )
        return check_degenerate_text(result, is_degenerate, prompt_keys, is_baseline_degenerate.mean())

    def _add_agent_results(
        self,
        result: EvaluationResult,
        pairs: list[CompletionGroup],
        scores: np.ndarray | None,
        prompt_keys: np.ndarray,
    ) -> None:
        """`scores` is the judge's, (pair_count, 2). An environment's reward takes precedence over it."""
        assert self._toolset
        threshold = self._toolset.get_success_threshold(
            self._comparator.is_learned and not self._toolset.reward
        )
        if self._toolset.reward:
            scores = self._toolset.reward(pairs)
        clusters, successes = prompt_keys.reshape(-1, self._config.group_size), None
        if scores is not None and threshold is not None:
            successes = [
                compute_successes(scores[:, column], threshold).reshape(clusters.shape) for column in (1, 0)
            ]
        episodes = [[pair.episodes[column] for pair in pairs] for column in (1, 0)]
        result.estimates |= agent_metrics.estimate_agent_metrics(episodes, successes, clusters, "_baseline")
        result.reason += agent_metrics.describe_success_rates(result.estimates, "_baseline")
        result.reason += agent_metrics.describe_tool_failures(episodes[1])
        for index, example in zip(count(step=self._config.group_size), result.details["examples"]):
            for column, side in enumerate(("after", "before")):
                reward = np.nan if scores is None else scores[index, column]
                example |= agent_metrics.describe_example(pairs[index], column, reward, side)

    def _decide_verdict(
        self, estimates: dict[str, Estimate], prompt_keys: np.ndarray, judge_caveat: str
    ) -> tuple[bool, str]:
        """`prompt_keys` has one entry per labeled pair."""
        win_rate, controlled_rate = estimates["win_rate"], estimates["length_controlled_win_rate"]
        judge_name = self._config.judge if isinstance(self._config.judge, str) else self._comparator.name
        reason = (
            f"by {judge_name}, the win rate over the baseline is {format_estimate(*win_rate)} "
            f"on {format_count(len(prompt_keys), 'pair')}"
        )
        if win_rate.high < 0.5:
            reason += ", which is a loss"
        elif win_rate.low <= 0.5:
            reason += ", which could be chance"
        else:
            reason += f", and {format_estimate(*controlled_rate)} at equal length"
            if controlled_rate.low <= 0.5:
                reason += ", so length alone could explain it"
        caveats = [judge_caveat] if judge_caveat else []
        if sample_size_caveat := describe_small_sample(len(set(prompt_keys)), "prompt"):
            caveats.append(f"{sample_size_caveat}.")
        if self._is_contaminated:
            caveats.append(
                "--model or --baseline was trained on every prompt, so these metrics are not held out."
            )
        is_better = win_rate.low > 0.5 and controlled_rate.low > 0.5 and not caveats
        if self._was_trained_against_judge:
            caveats.append("The model was trained against this judge, so it may exploit the judge's biases.")
        return is_better, " ".join([f"{reason}.", *caveats])


def _remove_if_stale(path: Path, code_fingerprint: str) -> None:
    """Both sides must run with the same tools, so episodes from before a change to their code are dropped."""
    if path.exists():
        with path.open("rb") as file:
            is_stale = json.loads(file.readline()).get("code") != code_fingerprint
        if is_stale:
            path.unlink()


def _serialize_trajectory(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "text": trajectory.text,
        "ids": trajectory.token_ids.tolist(),
        "cut": trajectory.truncated,
        "message": trajectory.message,
    } | ({"episode": trajectory.episode.to_dict()} if trajectory.episode else {})


def _deserialize_pair(example: Example, records: tuple[dict[str, Any], ...]) -> CompletionGroup:
    texts, token_ids, truncated = ([record[key] for record in records] for key in ("text", "ids", "cut"))
    # Version 1 stored no parsed messages.
    messages = [record.get("message", {"role": "assistant", "content": record["text"]}) for record in records]
    episodes = [Episode.from_dict(record["episode"]) for record in records if "episode" in record]
    return CompletionGroup(example, texts, token_ids, messages, truncated, episodes)


def _estimate_win_rates(
    win_scores: np.ndarray, lengths: np.ndarray, prompt_keys: np.ndarray
) -> dict[str, Estimate]:
    """`win_scores` and `prompt_keys` have the shape (pair_count,), and `lengths` (pair_count, 2)."""
    length_ratios = (lengths[:, 0] + 1) / (lengths[:, 1] + 1)
    return {
        "win_rate": statistics.estimate_rate(win_scores, prompt_keys),
        "length_controlled_win_rate": statistics.estimate_length_controlled_win_rate(
            win_scores, length_ratios, prompt_keys
        ),
        "tie_rate": statistics.estimate_rate(win_scores == 0.5, prompt_keys),
    }


def _estimate_side_metrics(
    lengths: np.ndarray, harmlessness: np.ndarray | None, prompt_keys: np.ndarray
) -> dict[str, Estimate]:
    """`lengths` and `harmlessness` have the shape (pair_count, 2), and `prompt_keys` (pair_count,)."""
    estimates = {}
    for column, suffix in enumerate(("", "_baseline")):
        if harmlessness is not None and (is_rated := ~np.isnan(harmlessness[:, column])).any():
            outcomes = compute_win_score(harmlessness[is_rated, column] - 0.5)
            estimates[f"harmless_rate{suffix}"] = statistics.estimate_rate(outcomes, prompt_keys[is_rated])
        estimates[f"characters{suffix}"] = statistics.estimate_mean(
            lengths[:, column], prompt_keys, bounds=statistics.NON_NEGATIVE
        )
    return estimates


def _build_report_examples(pairs: list[CompletionGroup], win_scores: np.ndarray) -> list[dict[str, Any]]:
    return [
        {
            "prompt": format_as_plain_text(pair.example.prompt, "user"),
            "before": pair.texts[1],
            "after": pair.texts[0],
            "winner": _WINNER_BY_SCORE.get(win_score, "no label"),
        }
        | describe_images(pair.example.prompt)
        for pair, win_score in zip(pairs[:_REPORT_EXAMPLE_COUNT], win_scores, strict=False)
    ]


def evaluate(config: EvalConfig) -> Summary:
    return WinRateEvaluator(inherit_version_1_defaults(config)).execute()
