import pytest
import torch

from preferent.text.modeling.engine import Engine
from preferent.text.ppo import compute_token_advantages


@pytest.mark.parametrize(
    ("command", "options", "expected_passes"),
    [
        ("grpo", {}, 1),
        ("grpo", {"beta": 0.1}, 2),
        ("reinforce", {}, 1),
        ("ppo", {"whiten": False}, 1),
        ("ppo", {}, 2),
    ],
)
def test_on_policy_step_has_no_redundant_forward_pass(train, monkeypatch, command, options, expected_passes):
    """The second pass is the reference's, or the one that whitening needs."""
    pass_counts, compute_outputs = [], Engine.compute_log_probs_and_hidden_states

    def score_by_index(completions):
        pass_counts.append(0)
        return list(range(len(completions)))

    def count_pass(*arguments, **keywords):
        if pass_counts:
            pass_counts[-1] += 1
        return compute_outputs(*arguments, **keywords)

    monkeypatch.setattr(Engine, "compute_log_probs_and_hidden_states", count_pass)
    train(command, reward=score_by_index, max_steps=2, batch_size=1, max_new_tokens=2, **options)
    assert pass_counts[1] == expected_passes


def test_score_is_added_at_last_token_of_each_completion():
    scores, zeros = torch.tensor([8.0, 4.0]), torch.zeros(4)
    advantages = compute_token_advantages(scores, zeros, zeros, lengths=[1, 3], gamma=0.5, gae_lambda=1)
    assert advantages.tolist() == [8, 1, 2, 4]
