"""RLAIF for images: a vision-language judge as the reward `judge:MODEL` of the `image` commands."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
from PIL.Image import Image

from preferent.data import images as image_files
from preferent.data.records import Example
from preferent.distributed.runtime import Runtime
from preferent.errors import ConfigError, JudgeError
from preferent.image.config import GenerationConfig, ImageJudgeOptions
from preferent.runs.config import RunConfig
from preferent.text.config import JUDGE_PREFIX
from preferent.text.data.batching import MicroBatcher
from preferent.text.judges.config import JudgeConfig
from preferent.text.judges.fingerprints import serialize_score_template
from preferent.text.judges.llm_judge import LLMJudge, Verdict
from preferent.text.judges.prompt_templates import build_score_template, get_column_fields
from preferent.text.judges.response_cache import make_cache_key

logger = logging.getLogger(__name__)


class ImageJudgeReward:
    """An image reward function: the judge's expected score from 1 to 10. Each rank judges its own images."""

    def __init__(self, spec: str, config: GenerationConfig) -> None:
        self.__name__, model = spec, spec.removeprefix(JUDGE_PREFIX)
        judge_config = JudgeConfig(
            model=model,
            data=(),
            out="",
            pointwise=True,
            preset="images",
            seed=config.seed,
            **{field.name: getattr(config, field.name) for field in fields(ImageJudgeOptions)},
        )
        if names := get_column_fields(build_score_template(judge_config).body):
            raise ConfigError(
                f"--template has the field {{{min(names)}}}. For images, it may hold only {{response}}, "
                "{prompt} and {criterion}."
            )
        runtime = Runtime(config.precision)
        runtime.distributed.leave_group()
        # A server's responses cost money, and a resumed run must see the same ones.
        has_cache = config.server and isinstance(config, RunConfig)
        cache_path = Path(config.out, "judge.replies") if has_cache else None  # type: ignore[attr-defined]
        self._judge = LLMJudge(model, judge_config, MicroBatcher(runtime), cache_path)
        self._judge.require_image_support()
        self.code_fingerprint = make_cache_key(
            self._judge.fingerprint, serialize_score_template(judge_config)
        )

    def __str__(self) -> str:
        return self.__name__

    def __call__(self, images: Sequence[Image], prompts: Sequence[str]) -> np.ndarray:
        files = [image_files.register_pil_image(image) for image in images]
        examples = [
            Example(prompt, ([{"role": "assistant", "content": [file.to_part()]}],))
            for prompt, file in zip(prompts, files, strict=True)
        ]
        try:
            verdicts = self._judge.score_completions(examples)
        finally:
            for file in set(files):
                image_files.delete_extracted(file)
        return self._fill_missing_scores(verdicts, prompts)

    def _fill_missing_scores(self, verdicts: Sequence[Verdict], prompts: Sequence[str]) -> np.ndarray:
        """An image without a score gets the mean of its prompt's others, which is an advantage of zero."""
        scores = np.array([verdict.value for verdict in verdicts])
        if not (is_missing := np.isnan(scores)).any():
            return scores
        summary = (
            f"The judge {self._judge.name} gave no score for {is_missing.sum()} of {len(scores)} images: "
            f"{verdicts[int(is_missing.argmax())].missing_reason}."
        )
        if is_missing.mean() > 0.5:
            raise JudgeError(f"{summary} Use a vision-language model that answers with a number.")
        logger.warning(f"{summary} They get the mean score.")
        for index in np.flatnonzero(is_missing).tolist():
            is_sibling = (np.array(prompts) == prompts[index]) & ~is_missing
            scores[index] = scores[is_sibling if is_sibling.any() else ~is_missing].mean()
        return scores
