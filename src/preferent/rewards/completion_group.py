"""The sampled completions of one prompt, in the forms that rewards, judges and output files take."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from preferent.data.records import Example, Message, Text
from preferent.rewards.episode import Episode, append_observation


class CompletionGroup(NamedTuple):
    """The completions of `example.prompt`. Every other field has one entry per completion.

    `texts` keep their reasoning delimiters. `messages` are the final assistant messages; if empty, each
    text is taken as a message's content. An empty `truncated` means that no completion is truncated.
    `episodes` is empty without tools.
    """

    example: Example
    texts: list[str]
    token_ids: list[list[int]]
    messages: Sequence[Message] = ()
    truncated: Sequence[bool] = ()
    episodes: Sequence[Episode] = ()

    def get_messages(self) -> list[Message]:
        return list(self.messages) or [{"role": "assistant", "content": text} for text in self.texts]

    def get_truncated(self) -> list[bool]:
        return [bool(flag) for flag in self.truncated] or [False] * len(self.texts)

    def select(self, indices: Sequence[int]) -> CompletionGroup:
        """Return the completions at `indices`."""
        texts, token_ids, messages, truncated = (
            [values[index] for index in indices]
            for values in (self.texts, self.token_ids, self.get_messages(), self.get_truncated())
        )
        episodes = [self.episodes[index] for index in indices] if self.episodes else ()
        return CompletionGroup(self.example, texts, token_ids, messages, truncated, episodes)  # type: ignore[arg-type]

    def get_prompts(self) -> list[Text]:
        """An environment may give each episode of a group a different prompt."""
        observations = [episode.observation for episode in self.episodes] or [""] * len(self.texts)
        return [append_observation(self.example.prompt, observation) for observation in observations]

    def split_by_prompt(self) -> list[CompletionGroup]:
        """Split the group, in order, into consecutive completions that have the same prompt."""
        runs = groupby(range(len(self.texts)), self.get_prompts().__getitem__)
        return [self.select(list(indices)) for _, indices in runs]

    def get_trl_completions(self) -> list[Text]:
        """For reward functions: strings if the prompt is a string, else message lists.

        Without tools, a message's `content` is the whole text, and the other parsed fields are beside it.
        """
        if self.episodes:
            return [deepcopy(episode.messages) for episode in self.episodes]
        if isinstance(self.example.prompt, str):
            return list(self.texts)
        return [
            [message | {"content": text}]
            for message, text in zip(self.get_messages(), self.texts, strict=True)
        ]

    def to_example(self) -> Example:
        """For judges, annotators, reward models and files: the parsed completions, with truncation flags.

        A string prompt becomes a user message if a completion has reasoning or tool calls.
        """
        prompt, messages, truncated = self.example.prompt, self.get_messages(), self.get_truncated()
        completions: tuple[Text, ...] = tuple([message] for message in messages)
        if self.episodes:
            prompt, completions = self._split_episodes()
        elif isinstance(prompt, str):
            if all(message.keys() <= {"role", "content"} for message in messages):
                completions = tuple(message["content"] for message in messages)
            else:
                prompt = [{"role": "user", "content": prompt}]
        return replace(
            self.example,
            prompt=prompt,
            completions=completions,
            comparisons=(),
            comparison_columns=(),
            scores=(),
            truncated=tuple(truncated) if any(truncated) else (),
        )

    def _split_episodes(self) -> tuple[Text, tuple[Text, ...]]:
        """If the environment's observations differ, each completion starts with its own as a user message."""
        if len({episode.observation for episode in self.episodes}) == 1:
            return self.get_prompts()[0], tuple(episode.messages for episode in self.episodes)
        return self.example.prompt, tuple(
            [*append_observation([], episode.observation), *episode.messages] for episode in self.episodes
        )
