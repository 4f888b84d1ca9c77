"""The `image` commands that take rewards. Judges are bound here, since `image` does not import `text`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from preferent.image import sampling
from preferent.image.config import GenerationConfig, is_judge
from preferent.image.methods import ddpo, dpo, dpok, rwr


def _bind_judges[ConfigType: GenerationConfig](
    run: Callable[[ConfigType], Any],
) -> Callable[[ConfigType], Any]:
    def run_with_judges(config: ConfigType) -> Any:
        if not any(map(is_judge, config.rewards)):
            return run(config)
        from preferent.workflows.image_judge import ImageJudgeReward  # It imports the text engine.

        rewards: Any = tuple(
            ImageJudgeReward(spec, config) if is_judge(spec) else spec for spec in config.rewards
        )
        return run(replace(config, reward=rewards))

    return run_with_judges


write_samples = _bind_judges(sampling.write_samples)
run_rwr = _bind_judges(rwr.run_rwr)
run_ddpo = _bind_judges(ddpo.run_ddpo)
run_dpok = _bind_judges(dpok.run_dpok)
run_dpo = _bind_judges(dpo.run_dpo)
