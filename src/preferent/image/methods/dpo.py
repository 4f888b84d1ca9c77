"""Diffusion-DPO (Wallace et al. 2023): Bradley-Terry on the change in each image's denoising loss.

The paper's margin also grows when the denoising loss of both images increases, which degrades the samples
in a long run. So the loss here adds the MSE between the policy's and the reference model's outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from math import prod

import numpy as np
import torch
from torch import Tensor

from preferent.common import statistics
from preferent.diffusion.ddim import compute_mse
from preferent.image.config import DPOConfig
from preferent.image.data import get_cluster_ids, split_labels
from preferent.image.evaluation import EVALUATION_SEED_TAG, record_label_results
from preferent.image.methods.job import ImageJob
from preferent.image.modeling.pipeline import ParameterOverrides
from preferent.objectives.preference import compute_dpo_loss, compute_win_score
from preferent.runs.batch_sampler import BatchSampler
from preferent.runs.summary import EvaluationResult, Summary, describe_small_sample, format_estimate
from preferent.runs.training_loop import MicroBatchMetrics

REFERENCE_PENALTY_COEF = 0.15
_MAX_EVAL_PAIRS = 256
_NOISE_SAMPLES_PER_EVAL_PAIR = 4
# Runs that lost reward had over 2.5 times their initial denoising loss. Default settings give about 1.1.
_MAX_ERROR_RATIO = 2.0


class DiffusionDPO(ImageJob[DPOConfig]):
    command = "image dpo"
    default_max_steps = 500
    default_batch_size = 32
    base_lr = 6e-4

    def __init__(self, config: DPOConfig) -> None:
        super().__init__(config)
        if self.dataset is None:
            config.raise_invalid_option("data", "given")
        self.fingerprints["data"] = self.dataset.validate_and_fingerprint("comparisons", command=self.command)
        self.apply_defaults(beta=round(0.1 * prod(self.model.latent_shape), 1))
        self._pairs = self.dataset.list_labels()
        train_indices, eval_indices = split_labels(self._pairs, config.eval_fraction, self.format_version)
        assert self.config.batch_size
        self._batch_sampler = BatchSampler(train_indices, self.config.batch_size, config.seed)
        self._eval_indices = self.rng(0).permutation(eval_indices)[:_MAX_EVAL_PAIRS].tolist()
        self._reference_parameters: dict[str, Tensor] = {}

    def on_train_start(self) -> None:
        self._reference_parameters = self.model.copy_trainable_parameters()

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        assert self.config.beta
        batch, scale = self._batch_sampler(step), self.config.beta / 2
        for indices in self._iterate_micro_batches(batch):
            target, reference_output, output = self._denoise_pairs(
                indices, step, [self._reference_parameters, None]
            )
            margins = _compute_loss_gap(output, target) - _compute_loss_gap(reference_output, target)
            preferences = torch.tensor(
                [self._pairs[index].preference for index in indices], device=self.device
            )
            output_mse = compute_mse(output, reference_output).view(2, -1).mean(0)
            losses = (
                compute_dpo_loss(margins, preferences, scale) + REFERENCE_PENALTY_COEF * scale * output_mse
            )
            metrics = {"loss": losses, "accuracy": compute_win_score(margins), "drift": output_mse}
            yield {name: values.sum() / len(batch) for name, values in metrics.items()}

    def compute_eval_losses(self) -> np.ndarray:
        """Return the denoising losses of the chosen and the rejected images, of shape (2, pair_count)."""
        local_losses: list[tuple[int, list[float]]] = []
        for indices in self._iterate_micro_batches(self._eval_indices):
            samples = [
                compute_mse(*self._denoise_pairs(indices, EVALUATION_SEED_TAG + sample_index, [None]))
                for sample_index in range(_NOISE_SAMPLES_PER_EVAL_PAIR)
            ]
            local_losses += zip(indices, torch.stack(samples).mean(0).view(2, -1).T.tolist(), strict=True)
        losses_by_index = dict(self.distributed.all_gather_objects(local_losses))
        return np.array([losses_by_index[index] for index in self._eval_indices]).reshape(-1, 2).T

    def extend_evaluation(
        self, result: EvaluationResult, losses_before: np.ndarray, losses_after: np.ndarray
    ) -> EvaluationResult:
        """Add the accuracy on held-out pairs, which determines the verdict if there is no reward."""
        cluster_ids = get_cluster_ids([self._pairs[index].prompt for index in self._eval_indices])
        estimates = result.estimates
        chosen_decrease, rejected_decrease = losses_before - losses_after
        if cluster_ids:
            win_scores = compute_win_score(chosen_decrease - rejected_decrease)
            estimates["accuracy"] = statistics.estimate_rate(win_scores, cluster_ids)
            estimates["error_ratio"] = statistics.estimate_mean(
                1 - chosen_decrease / losses_before[0].mean(), cluster_ids, bounds=statistics.NON_NEGATIVE
            )
            if not self.reward:
                pairs = [self._pairs[index] for index in self._eval_indices]
                result.held_out = record_label_results(pairs, chosen_decrease - rejected_decrease)
        if self.reward or not result.better:
            return result
        if caveat := describe_small_sample(len(set(cluster_ids)), "held-out prompt"):
            return replace(result, better=False, reason=f"{caveat}.")
        reason = (
            f"the accuracy on held-out pairs is {format_estimate(*estimates['accuracy'])}. Chance is 0.5."
        )
        error_ratio = estimates["error_ratio"][0]
        if error_ratio > _MAX_ERROR_RATIO:
            caveat = f"the images may be degraded, since the denoising loss grew {error_ratio:.1f} times"
            return replace(result, better=False, reason=f"{caveat}; {reason}")
        return replace(result, better=estimates["accuracy"][1] > 0.5, reason=reason)

    def _denoise_pairs(
        self, indices: Sequence[int], seed_tag: int, override_sets: Sequence[ParameterOverrides | None]
    ) -> list[Tensor]:
        """Return the target and the outputs, of shape (2 * len(indices), *latent_shape), chosen images first.

        The two images of a pair share their noise and their timestep.
        """
        prompts, image_paths, _ = zip(*(self._pairs[index] for index in indices), strict=True)
        chosen_paths, rejected_paths = zip(*image_paths, strict=True)
        noise, timesteps = self.sample_noise_and_timesteps([(seed_tag, index) for index in indices])
        x0 = self.load_latents(chosen_paths + rejected_paths)
        return self.model.compute_target_and_outputs(
            x0, noise.repeat(2, 1, 1, 1), timesteps.repeat(2), 2 * prompts, override_sets
        )

    def _iterate_micro_batches(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        pairs_per_micro_batch = max(1, self.sampler.micro_batch_size // 2)
        return batched(self.distributed.shard_items(indices), pairs_per_micro_batch, strict=False)


def _compute_loss_gap(output: Tensor, target: Tensor) -> Tensor:
    """Return the rejected image's denoising loss minus the chosen image's, of shape (pair_count,)."""
    return compute_mse(output, target).view(2, -1).diff(dim=0)[0]


def run_dpo(config: DPOConfig) -> Summary:
    return DiffusionDPO(config).execute()
