"""The value of an environment's `get_reward`, as one of a command's rewards."""

from collections.abc import Sequence

from preferent.rewards.base import RewardContext, RewardFunction
from preferent.rewards.completion_group import CompletionGroup


class EnvironmentReward(RewardFunction):
    """Reads the score that each episode recorded when it ended."""

    def __init__(self, name: str) -> None:
        self.name = name

    def score(self, groups: Sequence[CompletionGroup], context: RewardContext) -> list[float | None]:
        return [episode.environment_reward for group in groups for episode in group.episodes]
