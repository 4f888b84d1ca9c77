import peft
import pytest

from preferent.errors import ConfigError
from tests.text.modeling.checkpoints import (
    assert_close,
    build_trainable_model,
    compute_plain_log_probs,
    load_plain,
    read_tensors,
    save_adapter,
    train_and_export,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("architecture", "targets", "expected_names"),
    [
        ("llama", ["q_proj", "mlp.down_proj"], {"q_proj", "down_proj"}),
        ("llama", "q_proj, v_proj", {"q_proj", "v_proj"}),
        ("mixtral", ["o_proj", "gate_up_proj"], {"o_proj", "experts"}),
    ],
)
def test_targets_and_alpha_match_peft(model_of, tmp_path, architecture, targets, expected_names):
    base = model_of(architecture)
    _, trained = train_and_export(base, tmp_path, lora_rank=2, lora_alpha=5, lora_targets=targets)
    adapted_layers = [key.partition(".lora_")[0] for key in read_tensors(tmp_path) if ".lora_" in key]
    assert {name.rpartition(".")[2] for name in adapted_layers} == expected_names
    plain = peft.PeftModel.from_pretrained(load_plain(base), tmp_path)
    assert plain.peft_config["default"].lora_alpha == 5
    assert_close(trained, compute_plain_log_probs(plain))


def test_misspelled_target_lists_the_layers(model):
    with pytest.raises(ConfigError, match=r"v_prj matches no layer.*down_proj, gate_proj"):
        build_trainable_model(model, lora_rank=2, lora_targets=["q_proj", "v_prj"])


def test_continued_adapter_rejects_other_settings(model, tmp_path):
    save_adapter(tmp_path, load_plain(model), lora_alpha=8)
    build_trainable_model(tmp_path, lora_rank=4, lora_alpha=8, lora_targets=["q_proj", "v_proj"])
    with pytest.raises(ConfigError, match="alpha 8, but --lora-alpha is 16"):
        build_trainable_model(tmp_path, lora_rank=4, lora_alpha=16)
    with pytest.raises(ConfigError, match="on q_proj, v_proj, but --lora-targets is q_proj"):
        build_trainable_model(tmp_path, lora_rank=4, lora_targets=["q_proj"])
