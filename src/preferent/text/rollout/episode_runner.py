"""Runs a batch of episodes concurrently on one generation session."""

import math
import random
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import batched

import numpy as np

from preferent.data.records import Example
from preferent.text.data.prefix_tree import TokenIds
from preferent.text.generation.backend import GenerationBackend, GenerationSession
from preferent.text.rollout.call_scheduler import CallScheduler
from preferent.text.rollout.episode_state import EpisodeContext, EpisodeState
from preferent.text.rollout.toolset import EnvironmentType
from preferent.text.rollout.trajectory import Trajectory

# Which turns share a decoding batch changes the rounding of their logits. Waiting for fast tools makes that
# reproducible. Slow tools exhaust this budget, after which no episode waits for another.
_WAIT_BUDGET_SECONDS, _WAIT_SECONDS_PER_TURN = 0.5, 0.002
# Several batches may run at once, and they share the global random generators.
_reset_lock = threading.Lock()


def run_episodes(
    context: EpisodeContext,
    backend: GenerationBackend,
    examples: Sequence[Example],
    prompts: Sequence[TokenIds],
    group_size: int,
    seeds: Sequence[Sequence[int]],
    environment_seeds: Sequence[Sequence[int]],
) -> list[list[Trajectory]]:
    """Return `group_size` trajectories for each example. Every sequence has one entry per example."""
    episodes = [
        EpisodeState(context, example, prompt_ids, [*seed, member_index])
        for example, prompt_ids, seed in zip(examples, prompts, seeds, strict=True)
        for member_index in range(group_size)
    ]
    with closing(CallScheduler(context.toolset.options.tool_timeout)) as scheduler:
        if context.toolset.has_environment:
            reset_seeds = [[*seed, index] for seed in environment_seeds for index in range(group_size)]
            with _reset_lock:
                _reset_environments(episodes, reset_seeds, scheduler)
        with backend.open_session() as session:
            _sample_turns(episodes, group_size, session, scheduler)
        for index, episode in enumerate(episodes):
            scheduler.start_task(index, episode.score_environment())
        scheduler.collect_results(math.inf)
    trajectories = (episode.build_trajectory() for episode in episodes)
    return [list(group) for group in batched(trajectories, group_size, strict=True)]


def _reset_environments(
    episodes: Sequence[EpisodeState], seeds: Sequence[Sequence[int]], scheduler: CallScheduler
) -> None:
    """A `reset` that uses the global random generators runs alone, after they are seeded.

    The first episode of each environment type shows whether it uses them.
    """
    saved_states = random.getstate(), np.random.get_state()
    uses_generators: dict[EnvironmentType | None, bool] = {}
    concurrent_indices = []
    try:
        for index, (episode, seed) in enumerate(zip(episodes, seeds, strict=True)):
            if not uses_generators.get(episode.environment_type, True):
                concurrent_indices.append(index)
                continue
            integer_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
            random.seed(integer_seed)
            np.random.seed(integer_seed)
            scheduler.start_task(index, episode.reset_environment())
            scheduler.collect_results(math.inf)
            uses_generators.setdefault(episode.environment_type, _has_drawn_since_seeding(integer_seed))
        for index in concurrent_indices:
            scheduler.start_task(index, episodes[index].reset_environment())
        scheduler.collect_results(math.inf)
    finally:
        random.setstate(saved_states[0])
        np.random.set_state(saved_states[1])


def _has_drawn_since_seeding(seed: int) -> bool:
    return (
        random.random() != random.Random(seed).random()
        or np.random.rand() != np.random.RandomState(seed).rand()
    )


def _sample_turns(
    episodes: Sequence[EpisodeState], group_size: int, session: GenerationSession, scheduler: CallScheduler
) -> None:
    # The first turns of a group share one request, unless the environment gave them different prompts.
    indices_by_prompt: dict[tuple[int, bytes], list[int]] = {}
    for index, episode in enumerate(episodes):
        indices_by_prompt.setdefault((index // group_size, episode.prompt_ids.tobytes()), []).append(index)
    indices_by_request = {
        session.submit(episodes[indices[0]].build_request(len(indices))): indices
        for indices in indices_by_prompt.values()
    }
    wait_budget = _WAIT_BUDGET_SECONDS
    while session.has_pending or scheduler.has_pending:
        finished = session.step() if session.has_pending else []
        for request_id, member_index, completion in finished:
            index = indices_by_request[request_id][member_index]
            scheduler.start_task(index, episodes[index].handle_turn(completion))
        if not scheduler.has_pending:
            continue
        start_time = time.monotonic()
        results = scheduler.collect_results(wait_budget, require_result=not session.has_pending)
        if wait_budget > 0:
            wait_budget -= time.monotonic() - start_time
            wait_budget += _WAIT_SECONDS_PER_TURN * len(finished) if wait_budget > 0 else 0
        for index, has_next_turn in results:
            if has_next_turn:
                indices_by_request[session.submit(episodes[index].build_request())] = [index]
