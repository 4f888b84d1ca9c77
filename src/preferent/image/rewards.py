"""The image rewards that --reward names, and their weighted sum."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from preferent.common.imports import import_user_function
from preferent.common.signals import interruptible
from preferent.errors import RewardError
from preferent.image.config import GenerationConfig
from preferent.image.modeling.clip_scorer import ClipScorer
from preferent.image.toy_model.shapes_dataset import score_alignment
from preferent.rewards.code_fingerprint import fingerprint_code
from preferent.rewards.scoring import call_score_function, combine_scores

ImageRewardFunction = Callable[[list[Image.Image], list[str]], Any]

_JPEG_START_OF_SCAN = b"\xff\xda"


def compute_jpeg_kilobytes(image: Image.Image) -> float:
    """Return the size at quality 95, without the header, whose size is constant."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95)
    return len(buffer.getvalue().partition(_JPEG_START_OF_SCAN)[2]) / 1000


_BUILT_IN_REWARDS: dict[str, ImageRewardFunction] = {
    "jpeg": lambda images, prompts: [-compute_jpeg_kilobytes(image) for image in images],
    "jpeg-large": lambda images, prompts: [compute_jpeg_kilobytes(image) for image in images],
    "shapes": score_alignment,
}


class CompositeImageReward:
    """`images` are uint8 of shape (image_count, height, width, 3), and scores have shape (image_count,)."""

    def __init__(self, config: GenerationConfig, device: torch.device) -> None:
        self._weights = config.reward_weights
        self._functions: dict[str, ImageRewardFunction] = {}
        for spec in config.rewards:
            name = getattr(spec, "__name__", None) or Path(str(spec).rpartition(":")[2]).name
            if name in self._functions:
                name += "_" * len(self._functions)
            self._functions[name] = _load_reward_function(spec, device)

    def compute_code_fingerprint(self) -> str:
        """Covers the user's functions, so that a finished run is not reported for an edited reward."""
        return " ".join(
            getattr(function, "code_fingerprint", None) or fingerprint_code(function)
            for function in self._functions.values()
            if not isinstance(function, ClipScorer) and function not in _BUILT_IN_REWARDS.values()
        )

    def describe_truncation(self, prompts: Sequence[str]) -> list[str]:
        scorers = [function for function in self._functions.values() if isinstance(function, ClipScorer)]
        return [note for scorer in scorers for note in scorer.describe_truncation(prompts)]

    def compute_scores(self, images: np.ndarray, prompts: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the weighted sum as "reward", and each term as "reward/NAME" if there are several."""
        scores = {name: self._call_function(name, images, prompts) for name in self._functions}
        return combine_scores(scores, self._weights)

    def compute_total(self, images: np.ndarray, prompts: Sequence[str]) -> np.ndarray:
        return self.compute_scores(images, prompts)["reward"]

    def _call_function(self, name: str, images: np.ndarray, prompts: Sequence[str]) -> np.ndarray:
        def build_error(problem: str, index: int | None) -> RewardError:
            location = "" if index is None else f" for an image of {prompts[index]!r}"
            return RewardError(
                f"The reward {name} {problem}{location}. It receives a list of PIL images and a list of "
                "prompts, and must return one finite number for each image. Fix it and run the same "
                "command again."
            )

        arguments = [Image.fromarray(image) for image in images], list(prompts)
        with interruptible(f"the reward {name}"):
            return call_score_function(self._functions[name], arguments, len(images), build_error)


def _load_reward_function(spec: Any, device: torch.device) -> ImageRewardFunction:
    if callable(spec):
        return spec
    return (
        _BUILT_IN_REWARDS.get(spec) or import_user_function(str(spec), "--reward") or ClipScorer(spec, device)
    )
