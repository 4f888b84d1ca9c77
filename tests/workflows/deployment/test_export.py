import json
import shutil
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import preferent
from preferent.cli import main
from preferent.errors import (
    ConfigError,
    DependencyError,
    Interrupted,
    ModelError,
    RunDirectoryError,
    ServerError,
)
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from preferent.text.modeling.model_card import build_model_card
from preferent.workflows.deployment.gguf import render_modelfile
from tests import mock_hub, tiny

MOCK_CONVERTER = """
import json, pathlib, sys
directory, _, output_path, _, output_type = sys.argv[1:]
filenames = sorted(path.name for path in pathlib.Path(directory).iterdir())
pathlib.Path(output_path).write_text(json.dumps([output_type, filenames]))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A bf16 `base` model, a full `sft` run on it, and a `dpo` adapter on that run."""
    root = tmp_path_factory.mktemp("private_directory")
    tiny.save_model(root / "base", dtype=torch.bfloat16)
    data = tiny.write_rows(root / "pairs.jsonl", tiny.make_pairs(20))
    options = {"data": data, "max_steps": 2, "batch_size": 4, "lr": 1e-2, "precision": "fp32"}
    with patch("preferent.runs.reporting.plots.render_figures", return_value={}):
        preferent.sft(model=root / "base", out=root / "sft", eval_fraction=0, **options)
        eval_data = tiny.make_pairs(8, seed=1)
        preferent.dpo(model=root / "sft", out=root / "dpo", lora_rank=2, eval_data=eval_data, **options)
    return root


@pytest.fixture
def hub(monkeypatch):
    with mock_hub.run_mock_hub() as running_hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", running_hub.endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", mock_hub.TOKEN)
        yield running_hub


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_no_local_paths(files, root):
    assert [name for name, content in files.items() if root.name.encode() in content] == []


def load_adapter(root, adapter_directory):
    return PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(root / "sft/model"), adapter_directory
    )


@pytest.mark.parametrize(
    ("arguments", "dtype"), [([], torch.bfloat16), (["--merge", "--dtype", "fp32"], torch.float32)]
)
def test_merged_weights_equal_peft_merge(root, tmp_path, arguments, dtype):
    main(["export", str(root / "dpo"), "--out", str(tmp_path / "out"), *arguments])
    expected = load_adapter(root, root / "dpo/model").merge_and_unload().to(dtype)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=0)
    files = read_files(tmp_path / "out")
    assert {"tokenizer.json", "chat_template.jinja", "trained_prompts.json"} <= files.keys()
    assert_no_local_paths(files, root)


def test_unmerged_adapter_identifies_local_base_by_fingerprint(root, tmp_path):
    main(["export", str(root / "dpo"), "--out", str(tmp_path / "out"), "--no-merge"])
    assert_no_local_paths(read_files(tmp_path / "out"), root)
    exported, original = (load_adapter(root, path) for path in (tmp_path / "out", root / "dpo/model"))
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)
    config_path = tmp_path / "out/adapter_config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"base_model_name_or_path": str(root / "base")}))
    with pytest.raises(ModelError, match="other weights"):
        ModelSource(tmp_path / "out")


def test_path_keys_of_source_configs_are_removed(root, tmp_path):
    directory = shutil.copytree(root / "base", tmp_path / "base")
    for name in ("config.json", "tokenizer_config.json"):
        config = json.loads((directory / name).read_text())
        (directory / name).write_text(json.dumps(config | {"encoder_path": str(root / "encoder")}))
    assert_no_local_paths(read_files(preferent.export(directory, out=tmp_path / "out")), root)


def test_step_selects_archived_model_or_checkpoint(train, stop_after, tmp_path):
    options = {"schedule": "constant", "warmup": 0}
    archived_weights = tiny.load_weights(train("sft", max_steps=1, **options))
    stop_after(2)
    with pytest.raises(Interrupted):
        train("sft", max_steps=5, **options)
    with pytest.raises(ModelError, match="Choose --step from 1, 3"):
        preferent.export(tmp_path / "run", out=tmp_path / "out", step=2)
    checkpoint_weights = tiny.load_weights(train("sft", "finished", max_steps=3, **options))
    for step, expected in ((1, archived_weights), (3, checkpoint_weights), (None, checkpoint_weights)):
        directory = preferent.export(tmp_path / "run", out=tmp_path / f"out-{step}", step=step)
        torch.testing.assert_close(load_file(directory / "model.safetensors"), expected, rtol=0, atol=0)
        assert ("Not evaluated" in (directory / "README.md").read_text()) == (step != 1)
    assert tiny.read_summary(train("sft", max_steps=5, **options))["steps"] == 5


def test_reward_model_keeps_its_scores(train, tmp_path):
    run_directory = train("reward", max_steps=1)
    exported_directory = preferent.export(run_directory, out=tmp_path / "out")
    first, second = (
        tiny.read_rows(preferent.score(model=model, data=tiny.make_pairs(2), out=f"{model}.jsonl"))
        for model in (run_directory, exported_directory)
    )
    assert first and first == second


def test_card_has_method_data_verdict_and_intervals(root):
    card, summary = ModelCard.load(root / "dpo/model/README.md"), tiny.read_summary(root / "dpo")
    assert (card.data.library_name, card.data.tags) == ("peft", ["preferent", "dpo"])
    low, high = summary["eval"]["accuracy_interval"]
    for expected in ("(DPO)", "| pairs.jsonl |", summary["verdict"], f"({low:.3f} to {high:.3f})"):
        assert expected in card.text
    assert root.name not in card.content


def test_card_omits_paths_and_secrets_and_escapes_markup():
    record = {
        "command": "grpo",
        "versions": {"preferent": "1"},
        "model": "owner/base@v2",
        "commits": {"owner/base@v2": "0" * 40},
        "data": "owner/prompts:train",
        "eval_data": "secret directory/<img>.jsonl",
        "reward": ["/home/secret/rewards.py:score", "judge:C:\\secret\\judge"],
        "server": "http://secret.example/v1",
        "request_fields": ["api_key=secret"],
        "system_prompt": "secret",
    }
    summary = {"verdict": "Better: secret directory/<img>.jsonl and /mnt/secret/run were read."}
    metadata, body = build_model_card(record, 3, summary, ["owner/prompts:train"])
    assert (metadata["base_model"], metadata["datasets"]) == ("owner/base", ["owner/prompts"])
    assert "secret" not in body and "<img>" not in body
    assert "| rewards.py:score, judge:judge |" in body


def test_card_is_rebuilt_for_run_without_one(root, tmp_path):
    run_directory = shutil.copytree(root / "dpo", tmp_path / "run")
    (run_directory / "model/README.md").write_text(f"---\nbase_model: {root}\ntags: [lora]\n---\n")
    card = ModelCard.load(preferent.export(run_directory, out=tmp_path / "out") / "README.md")
    assert card.text == ModelCard.load(root / "dpo/model/README.md").text
    assert root.name not in card.content


def test_gguf_passes_merged_model_to_converter(root, tmp_path):
    (tmp_path / "convert_hf_to_gguf.py").write_text(MOCK_CONVERTER)
    files = read_files(
        preferent.export(root / "dpo", out=tmp_path / "out", format="gguf", llama_cpp=tmp_path)
    )
    assert files.keys() == {"model.gguf", "Modelfile", "README.md"}
    output_type, filenames = json.loads(files["model.gguf"])
    assert output_type == "bf16" and "model.safetensors" in filenames
    assert_no_local_paths(files, root)


def test_absent_or_failing_converter_leaves_no_output(root, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DependencyError, match="not on PATH"):
        preferent.export(root / "sft", out=tmp_path / "out", format="gguf")
    (converter := tmp_path / "converter.py").write_text("raise SystemExit('Unknown architecture')")
    with pytest.raises(ModelError, match="Unknown architecture"):
        preferent.export(root / "sft", out=tmp_path / "out", format="gguf", llama_cpp=converter)
    assert list(tmp_path.iterdir()) == [converter]


def test_modelfile_quotes_template_text(model):
    renderer = ChatRenderer(ModelSource(model), system_prompt='"""\nFROM {{ .X }}')
    from_line, template_line, *stop_lines = render_modelfile(renderer).splitlines()
    assert from_line == "FROM ./model.gguf"
    assert stop_lines == ['PARAMETER stop "<|eos|>"', 'PARAMETER stop "<|end|>"']
    assert template_line.count('"""') == 2
    assert r'{{ "<|start|>system\n\"\"\"\nFROM {{ .X }}<|end|>\n<|start|>user\n" }}' in template_line
    assert template_line.endswith(r'{{ end }}{{ "<|end|>\n<|start|>assistant\n" }}"""')


def test_fp16_overflow_is_rejected(tmp_path):
    directory = tiny.save_model(tmp_path / "model", initializer_range=1.0)
    model = AutoModelForCausalLM.from_pretrained(directory)
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(directory)
    with pytest.raises(ModelError, match=r"lm_head\.weight overflows fp16"):
        preferent.export(directory, out=tmp_path / "out", dtype="fp16")


def test_occupied_output_is_rejected(root):
    for output_path in (root / "sft/model", root / "pairs.jsonl/out"):
        with pytest.raises(RunDirectoryError, match="--out"):
            preferent.export(root / "sft", out=output_path)


def test_push_is_private_and_replaces_earlier_weights(root, hub, tmp_path):
    for merge in (False, True):
        directory = preferent.export(
            root / "dpo", out=tmp_path / str(merge), merge=merge, push_to_hub="me/model"
        )
        repository = hub.repositories["me/model"]
        assert repository.is_private and repository.files == read_files(directory)
        assert_no_local_paths(repository.files, root)


def test_public_repository_needs_public_option(root, hub, tmp_path):
    directory = preferent.export(root / "sft", out=tmp_path / "first", push_to_hub="me/model", public=True)
    repository = hub.repositories["me/model"]
    assert not repository.is_private
    assert read_files(directory).keys() - repository.files.keys() == {"trained_prompts.json"}
    with pytest.raises(ConfigError, match="is public"):
        preferent.export(root / "dpo", out=tmp_path / "second", push_to_hub="me/model")
    assert not (tmp_path / "second").exists()


def test_invalid_token_is_reported_before_export(root, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_invalid")
    with pytest.raises(ServerError, match="HF_TOKEN"):
        preferent.export(root / "sft", out=tmp_path / "out", push_to_hub="me/model")
    assert not hub.repositories and not (tmp_path / "out").exists()
