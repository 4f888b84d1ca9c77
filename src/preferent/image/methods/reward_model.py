"""`image reward`: a head on frozen CLIP embeddings, with the prompt-classification loss of Lee et al. 2023.

The paper builds negative prompts by rule-based perturbation. Here they are the nearest training prompts.
"""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from preferent.common import statistics
from preferent.common.progress import iterate_batches
from preferent.image.config import RewardConfig
from preferent.image.data import ImageDataset, get_cluster_ids, load_image, split_labels
from preferent.image.evaluation import record_label_results
from preferent.image.modeling.clip_scorer import REWARD_HEAD_FILENAME, ClipScorer, RewardHead
from preferent.objectives.preference import compute_bradley_terry_loss, compute_win_score
from preferent.runs.batch_sampler import BatchSampler
from preferent.runs.checkpoint import fingerprint_module
from preferent.runs.job import Job
from preferent.runs.model_metadata import MODEL_FORMAT_VERSION
from preferent.runs.pretrained import suppress_library_logging
from preferent.runs.summary import EvaluationResult, Summary, describe_small_sample, format_estimate
from preferent.runs.training_loop import MicroBatchMetrics

logger = logging.getLogger(__name__)

_NEGATIVE_PROMPT_COUNT = 15
_IMAGE_BATCH_SIZE = 16
_SIMILARITY_BATCH_SIZE = 1024


class ImageRewardModelJob(Job[RewardConfig]):
    command = "image reward"

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config)
        self._device = self.runtime.device_config.device
        self._dataset = dataset = ImageDataset(config.data)
        self.fingerprints["data"] = dataset.validate_and_fingerprint(
            "comparisons", "good/bad", command=self.command
        )
        self._is_pairwise = dataset.examples.kind == "comparisons"
        self._clip = ClipScorer(config.model, self._device)
        self.fingerprints["model"] = fingerprint_module(self._clip.model)
        self._truncation_notes = self._clip.describe_truncation(dataset.prompts)
        for note in self._truncation_notes:
            logger.info(note)

        labels = dataset.list_labels()
        self._prompts = list(dict.fromkeys(dataset.prompts))
        self._image_paths = list(dict.fromkeys(path for label in labels for path in label.image_paths))
        index_by_prompt = {prompt: index for index, prompt in enumerate(self._prompts)}
        index_by_path = {path: index for index, path in enumerate(self._image_paths)}
        # One row per label. `_image_indices` has two columns for pairs, and one for good/bad labels.
        self._prompt_indices = torch.tensor([index_by_prompt[label.prompt] for label in labels])
        self._image_indices = torch.tensor(
            [[index_by_path[path] for path in label.image_paths] for label in labels]
        )
        self._preferences = torch.tensor([label.preference for label in labels])
        self._train_rows, self._eval_rows = split_labels(labels, config.eval_fraction, self.format_version)
        self._eval_labels = [labels[row] for row in self._eval_rows]
        self._eval_cluster_ids = np.array(get_cluster_ids([labels[row].prompt for row in self._eval_rows]))
        self._batch_sampler = BatchSampler(self._train_rows, config.batch_size, config.seed)

    @cached_property
    def _image_embeddings(self) -> Tensor:
        """Shape (image_count, embedding_size)."""
        batches = iterate_batches("Embedding", self._image_paths, _IMAGE_BATCH_SIZE)
        return torch.cat([self._clip.embed_images([load_image(path) for path in paths]) for paths in batches])

    @cached_property
    def _prompt_embeddings(self) -> Tensor:
        """Shape (prompt_count, embedding_size)."""
        return self._clip.embed_prompts(self._prompts)

    @cached_property
    def _candidate_prompts(self) -> Tensor:
        """Shape (prompt_count, candidate_count): each prompt's index, then those of its negatives."""
        train_prompts = self._prompt_indices[self._train_rows].unique().to(self._device)
        candidate_count = min(_NEGATIVE_PROMPT_COUNT + 1, len(train_prompts))
        neighbors = [
            (embeddings @ self._prompt_embeddings[train_prompts].T).topk(candidate_count).indices
            for embeddings in self._prompt_embeddings.split(_SIMILARITY_BATCH_SIZE)
        ]
        candidates = train_prompts[torch.cat(neighbors)]
        candidates[:, 0] = torch.arange(len(candidates))
        return candidates

    @cached_property
    def _head(self) -> RewardHead:
        """First accessed in `build_model`, where torch's generator is seeded."""
        return RewardHead(self._image_embeddings.shape[1])

    def build_model(self) -> nn.Module:
        return self._head

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        batch = self._batch_sampler(step)
        rows = list(self.runtime.distributed.shard_items(batch))
        preferences = self._preferences[rows].to(self._device)
        margins = self._compute_margins(self._head, rows)
        label_loss = compute_bradley_terry_loss(margins, preferences).sum() / len(batch)

        first_images = self._image_embeddings[self._image_indices[rows, :1]]
        candidates = self._prompt_embeddings[self._candidate_prompts[self._prompt_indices[rows]]]
        logits = self._head(first_images, candidates)  # (len(rows), candidate_count)
        preferred_mask = preferences > 0.5
        prompt_loss = -(F.log_softmax(logits, 1)[:, 0] * preferred_mask).sum() / len(batch)
        loss = label_loss + self.config.prompt_weight * prompt_loss
        yield {"loss": loss, "label_loss": label_loss, "prompt_loss": prompt_loss}

    def export_model(self, directory: Path) -> None:
        with suppress_library_logging():
            self._clip.model.save_pretrained(directory)
            self._clip.processor.save_pretrained(directory)
        metadata = {"format_version": str(MODEL_FORMAT_VERSION)}
        save_file(self._head.state_dict(), directory / REWARD_HEAD_FILENAME, metadata)

    def evaluate_model(self) -> EvaluationResult:
        cluster_ids = self._eval_cluster_ids
        positive_mask = (self._preferences[self._eval_rows] > 0.5).numpy()
        details = {"notes": self._dataset.examples.format_drop_notes() + self._truncation_notes}
        if caveat := describe_small_sample(len(set(cluster_ids)), "held-out prompt"):
            return EvaluationResult(False, f"{caveat}.", {}, details)
        if not self._is_pairwise and len(set(positive_mask)) < 2:
            return EvaluationResult(False, "the held-out images are all good, or all bad.", {}, details)

        head = ClipScorer(self.run.model_directory, self._device).head
        assert head
        estimates = {}
        for name, score_function in (("accuracy", head), ("cosine_accuracy", torch.linalg.vecdot)):
            margins = self._compute_margins(score_function, self._eval_rows).cpu().numpy()
            if self._is_pairwise:
                outcomes = compute_win_score(margins)
            else:  # The AUC: how often a good image scores above a bad one.
                outcomes = statistics.compute_auc_placements(margins[positive_mask], margins[~positive_mask])
            estimates[name] = statistics.estimate_rate(outcomes, cluster_ids[positive_mask])
        reason = (
            f"the accuracy on held-out pairs is {format_estimate(*estimates['accuracy'])}, where chance is "
            f"0.5 and CLIP's cosine similarity gets {estimates['cosine_accuracy'].value:.3f}."
        )
        margins = self._compute_margins(head, self._eval_rows).cpu().numpy()
        held_out = record_label_results(self._eval_labels, margins)
        return EvaluationResult(estimates["accuracy"].low > 0.5, reason, dict(estimates), details, held_out)

    def _compute_margins(self, score_function: Callable[..., Tensor], rows: list[int]) -> Tensor:
        """Return each pair's score difference, or each single image's score, of shape (len(rows),)."""
        image_embeddings = self._image_embeddings[self._image_indices[rows]]
        prompt_embeddings = self._prompt_embeddings[self._prompt_indices[rows, None]]
        scores = score_function(image_embeddings, prompt_embeddings)
        return scores[:, 0] - scores[:, 1] if self._is_pairwise else scores[:, 0]


def train_reward_model(config: RewardConfig) -> Summary:
    return ImageRewardModelJob(config).execute()
