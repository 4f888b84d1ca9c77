import pytest
import torch

from preferent.text.evaluation import tensor_cores
from preferent.text.modeling.engine import Engine
from tests import tiny


@pytest.fixture
def tf32_calls(monkeypatch):
    """Emulates TF32 as an error of about 1e-4 in the hidden states, and records each affected pass."""
    calls, run_backbone = [], Engine.run_backbone

    def run_with_error(*arguments, **options):
        hidden_states = run_backbone(*arguments, **options)
        if torch.get_float32_matmul_precision() == "highest":
            return hidden_states
        calls.append(len(hidden_states))
        return hidden_states + 1e-4 * (1e6 * hidden_states).sin()

    monkeypatch.setattr(Engine, "run_backbone", run_with_error)
    monkeypatch.setattr(tensor_cores, "could_use_tf32", lambda *_: True)
    return calls


@pytest.mark.parametrize(
    ("command", "lr", "pass_count"), [("dpo", 3e-3, 4), ("dpo", 1e-7, 2), ("reward", 3e-3, 2)]
)
def test_evaluation_uses_tf32_only_if_margins_exceed_its_error(train, tf32_calls, command, lr, pass_count):
    """Each model runs the sample in one pass, and then the held-out rows in another."""
    train(command, lr=lr, eval_fraction=0.2, token_budget=4096)
    assert len(tf32_calls) == pass_count and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.gpu
def test_tf32_evaluation_matches_full_precision(train, monkeypatch):
    options = {"precision": "auto", "eval_fraction": 0.3, "epochs": 3}
    run = train("dpo", **options)
    expected = tiny.read_summary(run)["eval"]
    (run / "summary.json").unlink()
    decisions, is_margin_preserved = [], tensor_cores.is_margin_preserved
    monkeypatch.setattr(tensor_cores, "MIN_TOKEN_COUNT", 0)
    monkeypatch.setattr(
        tensor_cores,
        "is_margin_preserved",
        lambda margins: not decisions.append(is_margin_preserved(margins)),
    )
    actual = tiny.read_summary(train("dpo", **options))["eval"]
    name = "chosen_log_probability_change"
    assert decisions == [True] and actual[name] == pytest.approx(expected[name], rel=0.02)
