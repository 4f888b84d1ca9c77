"""On-policy distillation (Agarwal et al. 2024): minimize KL(student || teacher) on the student's own samples.

With a local teacher, the KL at each position covers the whole vocabulary. A server returns only the sampled
tokens' log-probs, which give an unbiased estimate of the same gradient. A reward adds GRPO's loss.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from preferent.errors import ModelError
from preferent.kernels.segment_sum import compute_segment_sums
from preferent.objectives.policy_gradient import compute_ppo_clip_loss
from preferent.runs.summary import EvaluationResult, Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import DistillConfig
from preferent.text.data.prefix_tree import PrefixTree, TokenSequence
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.evaluation.distillation import TEACHER_KL, evaluate_distillation
from preferent.text.evaluation.online import compare_samples
from preferent.text.grpo import GRPO
from preferent.text.modeling import provenance
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.modeling.engine import Engine, count_completion_tokens
from preferent.text.modeling.reverse_kl import compute_reverse_kl, compute_scored_hidden_states
from preferent.text.rollout.batch import RolloutBatch, RolloutMicroBatch
from preferent.text.rollout.rollout_server import compute_max_sequence_length
from preferent.text.rollout.teachers import LocalTeacher, ServerTeacher, Teacher, validate_local_teacher
from preferent.text.rollout.trajectory import RolloutGroup


class Distill(GRPO[DistillConfig]):
    command = "distill"
    default_kl_coef = 0.0  # The teacher already constrains the student.
    trains_on_unscored = True

    def __init__(self, config: DistillConfig) -> None:
        super().__init__(config)
        self._required_length = compute_max_sequence_length(config, self.dataset.tokenized)
        self._teacher_source = None
        if not config.teacher_server:
            self._teacher_source = source = resolve_source(config.teacher, config.trust_remote_code)
            validate_local_teacher(source, self.renderer.tokenizer, self._required_length)
            self.fingerprints["teacher"] = source.fingerprint

    @cached_property
    def teacher(self) -> Teacher:
        """A finished run needs no teacher, so it is loaded on first use. That is a collective operation."""
        if self._teacher_source:
            return LocalTeacher(self._teacher_source, self.runtime, self.config.temperature)
        return ServerTeacher(self.config, self.renderer.tokenizer, self._required_length, self.runtime)

    def get_teacher_digests(self) -> set[str]:
        source = self._teacher_source
        name_digest = provenance.hash_source_name(source.name if source else str(self.config.teacher))
        inherited_digests = provenance.load_feedback_sources(source) if source else set()
        return super().get_teacher_digests() | inherited_digests | {name_digest}

    def build_model(self) -> nn.Module:
        has_full_distribution = self.teacher.lm_head is not None
        model = super().build_model()
        if has_full_distribution and not self.engine.has_exact_head:
            raise ModelError(
                f"The logits of {self.source.display_name} are not a projection of its last hidden states, "
                "so it cannot learn from a local teacher. Use --teacher-server."
            )
        return model

    def has_gradient(self, scores: Tensor) -> bool:
        return True

    def prepare_rollout(self, rollout: RolloutBatch) -> None:
        if "reward" in rollout.metrics:
            super().prepare_rollout(rollout)
        self.runtime.join_pending_passes()
        with self.runtime.distributed.broadcast_errors():
            outputs = self.teacher.compute_outputs(
                [micro_batch.sequences for micro_batch in rollout.micro_batches]
            )
        for micro_batch, teacher_outputs in zip(rollout.micro_batches, outputs, strict=True):
            micro_batch.teacher_outputs = teacher_outputs

    def loss(self, micro_batch: RolloutMicroBatch) -> MicroBatchMetrics:
        assert micro_batch.teacher_outputs is not None
        kl, log_probs = self._compute_token_kl(
            self.engine, micro_batch.sequences, micro_batch.teacher_outputs
        )
        metrics = self.compute_reward_loss(micro_batch, log_probs)
        token_losses = kl
        if not self.teacher.lm_head:
            old_log_probs = micro_batch.record_old_log_probs(log_probs)
            advantages = micro_batch.teacher_outputs - old_log_probs
            token_losses = compute_ppo_clip_loss(
                log_probs - old_log_probs, advantages, self.clip_low, self.clip_high
            )
            token_losses, kl = map(micro_batch.apply_importance_weights, (token_losses, -advantages))
        token_count = micro_batch.rollout_token_count
        loss = metrics.pop("loss") + self.config.teacher_weight * token_losses.sum() / token_count
        return {"loss": loss, TEACHER_KL: kl.detach().sum() / token_count, **metrics}

    def compare_models(self, rows: list[TokenizedExample]) -> EvaluationResult:
        comparison = compare_samples(
            self.collector,
            rows,
            self.dataset,
            self.get_model_pair(),
            self.work,
            self.renderer,
            self.config.seed,
            self.add_teacher_kl,
        )
        return evaluate_distillation(comparison, self.dataset)

    def add_teacher_kl(self, engine: Engine, groups: list[RolloutGroup]) -> list[RolloutGroup]:
        """Give each completion, which `engine` sampled, its mean KL per token as a score."""
        teacher = self.teacher

        def compute_mean_kl(trees: list[PrefixTree]) -> Tensor:
            sequences, lengths = (
                [sequence for tree in trees for sequence in tree],
                count_completion_tokens(trees),
            )
            kl, _ = self._compute_token_kl(engine, sequences, teacher.compute_outputs([sequences])[0])
            return compute_segment_sums(kl, lengths) / engine.to_index_tensor(np.array(lengths))

        engine.matches_decoding = True
        trees = [group.build_tree([index]) for group in groups for index in range(len(group.trajectories))]
        values = np.concatenate(self.work.map_completions(engine, compute_mean_kl, trees)).reshape(
            len(groups), -1
        )
        return [
            replace(group, scores=group.scores | {TEACHER_KL: kl})
            for group, kl in zip(groups, values, strict=True)
        ]

    def _compute_token_kl(
        self, engine: Engine, sequences: Sequence[TokenSequence], teacher_outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the KL, or its one-sample estimate, and the student's log-probs. Both are (num_tokens,)."""
        temperature = self.config.temperature
        if not (teacher_head := self.teacher.lm_head):
            log_probs = engine.compute_token_log_probs(sequences, temperature)
            return log_probs - teacher_outputs, log_probs
        assert engine.lm_head
        states = compute_scored_hidden_states(engine, sequences)
        targets = engine.to_index_tensor(
            np.concatenate([sequence.ids[sequence.scored] for sequence in sequences])
        )
        return compute_reverse_kl(engine.lm_head, states, teacher_head, teacher_outputs, targets, temperature)


def train_distill(config: DistillConfig) -> Summary:
    return Distill(config).execute()
