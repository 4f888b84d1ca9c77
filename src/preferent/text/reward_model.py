"""A Bradley-Terry reward model, exported as a plain sequence classifier with one label."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor

from preferent.common import atomic_io
from preferent.errors import ModelError
from preferent.objectives.preference import compute_bradley_terry_loss
from preferent.runs.summary import EvaluationResult, Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import RewardConfig
from preferent.text.data.preference_batch import PreferenceBatch
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.evaluation.offline import HeldOutPairs
from preferent.text.evaluation.tensor_cores import preserves_score_margins, use_tf32
from preferent.text.job import TextJob
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.loading import get_head_parameter_names
from preferent.text.rollout.scorer import compute_class_logits

NEW_HEAD_LR_MULTIPLIER = 10.0


class RewardModelJob(TextJob[RewardConfig]):
    command = "reward"
    data_kinds = ("comparisons",)
    base_lr = 1e-4
    trains_reward_model = True
    tokenization_options: ClassVar = {"whole": True}

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config)
        if self.source.config.is_encoder_decoder:
            raise ModelError(
                f"{config.model} is an encoder-decoder. Start a reward model from a decoder or an encoder."
            )
        self._held_out_rewards: np.ndarray | None = None  # (num_completions,); set by finalize_model

    def get_lr_multipliers(self) -> dict[str, float]:
        # A newly initialized head needs larger updates. LoRA's default learning rate is already high.
        if self.source.has_reward_head or self.config.lora_rank:
            return {}
        return dict.fromkeys(get_head_parameter_names(self.engine.model), NEW_HEAD_LR_MULTIPLIER)

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        engine, rows = self.engine, self.rows(step)
        for indices in self.work.micro_batches(engine, [row.tree for row in rows]):
            pairs = PreferenceBatch.from_rows([rows[index] for index in indices], len(rows), engine.device)
            rewards = self._compute_rewards(engine, [rows[index].tree for index in indices])
            margin = pairs.compute_margins(rewards)
            yield {
                "loss": pairs.compute_weighted_sum(compute_bradley_terry_loss(margin, pairs.preference)),
                "accuracy": pairs.compute_accuracy(margin),
                "margin": pairs.compute_weighted_sum(margin),
            }

    def finalize_model(self, directory: Path) -> None:
        """The loss determines rewards only up to a constant, so store their mean for RL to subtract."""
        engine = self.get_model_pair(directory).load_trained()
        trees = [row.tree for row in self.dataset.get_held_out_rows() or self.rows(1)]
        compute_rewards = partial(self._compute_rewards, engine)
        with use_tf32(preserves_score_margins(self.work, engine, compute_rewards, trees)):
            self._held_out_rewards = rewards = np.concatenate(
                self.work.map_completions_with_progress(engine, compute_rewards, trees)
            )
        if self.runtime.distributed.is_main:
            path = directory / "config.json"
            atomic_io.write_json(path, atomic_io.read_json(path) | {"mean_score": float(rewards.mean())})

    def evaluate_model(self) -> EvaluationResult:
        if self._held_out_rewards is None:  # An earlier process exported the model.
            self.finalize_model(self.run.model_directory)
        return super().evaluate_model()

    def measure(self, rows: list[TokenizedExample]) -> EvaluationResult:
        assert self._held_out_rewards is not None
        return HeldOutPairs(self.dataset, rows).evaluate_scores(self._held_out_rewards, with_calibration=True)

    def _compute_rewards(self, engine: Engine, trees: list[PrefixTree]) -> Tensor:
        """Return a (num_completions,) tensor."""
        return compute_class_logits(engine, self.renderer, trees)[:, 0]


def train_reward_model(config: RewardConfig) -> Summary:
    return RewardModelJob(config).execute()
