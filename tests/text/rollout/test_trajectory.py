import numpy as np

from preferent.data.records import Example
from preferent.text.rollout.trajectory import RolloutGroup, Trajectory


def test_trajectory_sequence_masks_prompt_and_tokens_that_were_not_sampled():
    trajectory = Trajectory(
        token_ids=np.array([7, 8, 9], np.int32),
        loss_mask=np.array([True, False, True]),
        sampler_log_probs=np.zeros(2),
        entropy=0.0,
        text="",
        messages=(),
        finish_reason="stop",
        policy_version=0,
    )
    token_ids, loss_mask, completion_index = trajectory.to_sequence(np.array([5, 6], np.int32), 3)
    assert token_ids.tolist() == [5, 6, 7, 8, 9]
    assert loss_mask.tolist() == [False, False, True, False, True]
    assert (completion_index, trajectory.sampled_token_count) == (3, 2)


def test_split_keeps_shared_turns_together_and_counts_them_once():
    def make_trajectory(first_turn_id, last_id):
        token_ids = np.array([first_turn_id] * 40 + [last_id], np.int32)
        return Trajectory(token_ids, token_ids > 0, np.zeros(41), 0.0, "", (), "stop", 0)

    trajectories = [make_trajectory(1 + index % 2, index) for index in range(6)]
    group = RolloutGroup(Example(""), np.ones(4, np.int32), trajectories)
    assert group.split_indices(range(6), 100) == [[0, 1, 2, 3, 4, 5]]
    assert group.split_indices(range(6), 50) == [[0, 2, 4], [1, 3, 5]]
