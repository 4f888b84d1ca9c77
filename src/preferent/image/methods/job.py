"""The base of the four fine-tuning methods: the pipeline, its defaults, export and evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil, prod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from preferent.image import evaluation
from preferent.image.config import FineTuningConfig
from preferent.image.data import ImageDataset, compute_holdout_mask, load_image
from preferent.image.modeling.ddim_sampler import DDIMSampler, Seed, sample_noise
from preferent.image.modeling.export import export_pipeline
from preferent.image.modeling.loading import describe_pipeline, load_recorded_pipeline
from preferent.image.modeling.pipeline import DiffusionPipelineAdapter
from preferent.image.rewards import CompositeImageReward
from preferent.image.sampling import get_distinct_prompts, report_truncation
from preferent.runs.checkpoint import fingerprint_module
from preferent.runs.job import Job
from preferent.runs.summary import EvaluationResult

_MAX_CPU_PARAMETER_COUNT = 10_000_000
_MAX_CACHED_PIXELS = 2**24


class ImageJob[ConfigType: FineTuningConfig](Job[ConfigType]):
    """`base_lr` is the default learning rate for a UNet of up to a million parameters."""

    default_max_steps: ClassVar[int]
    default_batch_size: ClassVar[int] = 8
    base_lr: ClassVar[float]

    def __init__(self, config: ConfigType) -> None:
        super().__init__(config)
        self.distributed, self.device = self.runtime.distributed, self.runtime.device_config.device
        self.dataset = None if config.data is None else ImageDataset(config.data)
        self.reward = CompositeImageReward(config, self.device) if config.rewards else None
        self._base_record = describe_pipeline(config.model)
        self.model, self.sampler = self._load_model(self._base_record)
        image_size = self.model.width, self.model.height
        self._load_pixels = lru_cache(_MAX_CACHED_PIXELS // prod(image_size))(
            lambda path: np.asarray(load_image(path, image_size))
        )

        prompts = get_distinct_prompts(self.model, config.model, self.dataset)
        self.notes = self.dataset.examples.format_drop_notes() if self.dataset else []
        self.notes += report_truncation(self.model, config.model, prompts, self.reward)
        self.train_prompts = self.eval_prompts = prompts
        if self.model.is_conditional:
            holdout_mask = compute_holdout_mask(prompts, config.eval_fraction, self.format_version)
            self.train_prompts = [prompts[index] for index in np.flatnonzero(~holdout_mask)]
            self.eval_prompts = [prompts[index] for index in np.flatnonzero(holdout_mask)]

        self.fingerprints["model"] = fingerprint_module(self.model.unet)
        self.fingerprints["data"] = self.dataset.examples.fingerprint if self.dataset else None
        if self.reward:
            self.result_fingerprints["reward"] = self.reward.compute_code_fingerprint()
        self._apply_size_defaults()

    def build_model(self) -> nn.Module:
        self.model.make_trainable(self.config.lora_rank)
        for parameter in self.model.unet.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(self.runtime.device_config.dtype)
        if self.config.activation_checkpointing:
            self.model.unet.enable_gradient_checkpointing()
        return self.model.unet

    def sample_noise_and_timesteps(
        self, seeds: Sequence[Seed], use_all_timesteps: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return noise of shape (len(seeds), *latent_shape), and timesteps within `--trained-share`."""
        timestep_count = self.model.schedule.num_train_timesteps
        trained_count = (
            timestep_count if use_all_timesteps else ceil(self.config.trained_share * timestep_count)
        )
        timesteps = [
            self.rng(*seed).integers(timestep_count - trained_count, timestep_count) for seed in seeds
        ]
        noise = sample_noise([(self.config.seed, *seed, 0, 1) for seed in seeds], self.model.latent_shape)
        return noise.to(self.device), torch.tensor(timesteps)

    def load_latents(self, image_paths: Sequence[Path]) -> Tensor:
        """Return latents of shape (len(image_paths), *latent_shape)."""
        return self.model.encode_images(np.stack([self._load_pixels(path) for path in image_paths]))

    def export_model(self, directory: Path) -> None:
        export_pipeline(self.model, directory, self._base_record, self.config.merge)

    def evaluate_model(self) -> EvaluationResult:
        """Load the initial and then the exported model from their files, in fp32, and compare them."""
        prompts = evaluation.duplicate_prompts(
            self.eval_prompts or self.train_prompts, self.config.eval_images
        )
        images, eval_losses = {}, {}
        records = {"before": self._base_record, "after": describe_pipeline(self.run.model_directory)}
        for stage, record in records.items():
            del self.model, self.sampler  # Only one model is in memory at a time.
            self.model, self.sampler = self._load_model(record)
            images[stage] = evaluation.sample_evaluation_images(
                self.sampler, prompts, self.config.seed, self.distributed
            )
            eval_losses[stage] = self.compute_eval_losses()
        result = evaluation.compare_images(images["before"], images["after"], prompts, self.reward)
        result = self.extend_evaluation(result, eval_losses["before"], eval_losses["after"])

        media = {}
        for stage, stage_images in images.items():
            media[f"{stage}, from the same seeds"] = filename = f"{stage}-{self.run.total_steps}.png"
            if self.distributed.is_main:
                evaluation.write_image_grid(stage_images, self.run.path / filename)
        result.details |= {"media": media, "prompts": prompts, "notes": self.notes}
        if not self.eval_prompts:
            caveat = "no prompt was held out, so these were trained on"
            result.details["contaminated"] = True
            return replace(result, better=False, reason=f"{caveat}; {result.reason}")
        return result

    def compute_eval_losses(self) -> np.ndarray:
        """Return the method's held-out losses, if it has any. `model` is each evaluated model in turn."""
        return np.zeros(0)

    def extend_evaluation(
        self, result: EvaluationResult, losses_before: np.ndarray, losses_after: np.ndarray
    ) -> EvaluationResult:
        """Combine the comparison of the images with the results of `compute_eval_losses`."""
        return result

    def _load_model(self, record: dict[str, Any]) -> tuple[DiffusionPipelineAdapter, DDIMSampler]:
        model = DiffusionPipelineAdapter(load_recorded_pipeline(record, self.config.out), self.device)
        return model, DDIMSampler(model, self.config)

    def _apply_size_defaults(self) -> None:
        parameter_count = self.model.unet.num_parameters()
        # For Stable Diffusion, this factor is about 1/30.
        lr = self.base_lr * min(1, 1e6 / parameter_count) ** 0.5
        if self.config.lora_rank:
            lr = min(10 * lr, 1e-3)
        max_steps, batch_size = self.default_max_steps, self.default_batch_size
        # Low-resolution models are usually trained on a CPU, where a large one would take a day.
        if self.model.is_low_resolution and parameter_count > _MAX_CPU_PARAMETER_COUNT:
            max_steps, batch_size = max_steps // 15, batch_size // 4
        self.apply_defaults(
            lr=float(f"{lr:.2g}"),
            max_steps=max_steps,
            batch_size=batch_size,
            sampling_steps=self.sampler.step_count,
            guidance=self.sampler.guidance_scale,
        )
