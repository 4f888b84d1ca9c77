from pathlib import Path

import pytest
import torch

import preferent
from preferent.distributed.runtime import Runtime
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.modeling.trainable_model import load_frozen_model


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize("run", ["finished/dpo-lora", "finished/reward-encoder", "stopped/dpo-reasoning"])
def test_run_exports_with_its_weights_and_a_card(run, tmp_path):
    directory = preferent.export(run, out=tmp_path / "exported", dtype="fp32")
    exported, original = (
        load_frozen_model(resolve_source(model), Runtime("fp32"), torch.float32) for model in (directory, run)
    )
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)
    card = (directory / "README.md").read_text()
    assert ("Not evaluated" in card) == run.startswith("stopped")
    assert "## Training" in card and str(Path.cwd()) not in card
