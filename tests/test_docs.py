"""Every command and Python example of the manual, in the order of its page, on tiny models."""

import re
import shlex
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

import preferent
from preferent.annotation.collection import wait_for_labels
from preferent.cli import main
from preferent.cli.option_reference import render_option_reference
from preferent.commands import Command
from preferent.common.output_manifest import is_run_directory
from preferent.data.label_store.store import LabelStore
from tests import launched, tiny, tiny_vision
from tests.mock_server import make_judge_handler
from tests.scripted_annotator import run_scripted_annotator

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?ms)^```(sh|python|toml)\n(.*?)^```")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_OPTIONS = {
    # A tiny random model is no better than chance as a judge.
    "text": {"max_steps": 2, "max_new_tokens": 4, "allow_untrusted_judge": True},
    "image": {"max_steps": 2, "batch_size": 4, "group_size": 2, "sampling_steps": 2, "eval_images": 2},
    "control": {"max_steps": 2000, "eval_episodes": 2, "episodes": 1, "video": False, "labels": 4},
    "behavior": {"max_steps": 64, "envs": 4, "data_steps": 3000, "window": 4, "labels": 200, "batch_size": 8}
    | {"trials": 5, "eval_episodes": 2, "video": False, "steps": None},
    "workflows": {"max_new_tokens": 4},
}


@pytest.fixture
def server_url(model_of, server, monkeypatch, tmp_path, tmp_path_factory):
    """A working directory with the files that the examples assume. Local directories replace Hub models."""
    monkeypatch.chdir(tmp_path)
    for name in (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "distilbert/distilgpt2",
        "google/flan-t5-base",
    ):
        shutil.copytree(model_of("llama"), name)
    classes = ["negative", "positive"]
    tiny.save_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "bert", classes=classes)
    shutil.copytree(
        tiny_vision.get_model(tmp_path_factory, "idefics3"), "HuggingFaceTB/SmolVLM-256M-Instruct"
    )
    preferent.data.convert(tiny_vision.make_color_pairs(12), out="photos.jsonl")
    shutil.copytree(ROOT / "examples", "examples")
    pairs = tiny.make_pairs(40)
    for name in ("pairs", "test"):
        tiny.write_rows(Path(f"{name}.jsonl"), pairs)
    for name in ("prompts", "held-out", "review-openings"):
        tiny.write_rows(Path(f"{name}.jsonl"), [{"prompt": row["prompt"][0]["content"]} for row in pairs])
    tiny.write_rows(Path("chats.jsonl"), [{"messages": row["prompt"] + row["chosen"]} for row in pairs])
    shutil.copy(ROOT / "tests/data/cases/title_row_empty_rows_text_cells.xlsx", "reviews.xlsx")
    server.handler = make_judge_handler(lambda text: tiny.score_lowercase_fraction([text])[0])

    def run_with_small_options(command, config, run=Command.run):
        overrides = SMALL_OPTIONS.get(type(config).__module__.split(".")[1], {})
        return run(
            command,
            replace(config, **{f.name: overrides[f.name] for f in fields(config) if f.name in overrides}),
        )

    def annotate_all_questions():
        for path in Path().rglob("*.labels"):
            with run_scripted_annotator(path, len), LabelStore(path) as store:
                wait_for_labels(store, "http://127.0.0.1/")
        raise KeyboardInterrupt

    monkeypatch.setattr(Command, "run", run_with_small_options)
    monkeypatch.setattr("preferent.workflows.annotate._wait_for_interrupt", annotate_all_questions)
    with run_scripted_annotator(tmp_path / "runs/swing/clips.labels", len):
        yield server.address


def create_input_runs(text):
    """Create the runs that a page reads and does not write."""
    for name in set(re.findall(r"runs/([\w-]+)", text)) - set(
        re.findall(r"""out[ =]"?runs/([\w-]+)\s""", text)
    ):
        if name in ("sft", "reward", "dpo", "simpo", "polite"):
            command = getattr(preferent, name, preferent.dpo)
            command(model="distilbert/distilgpt2", data="pairs.jsonl", out=f"runs/{name}")


def assert_has_result(path):
    if is_run_directory(path):
        summary = tiny.read_summary(path)
        assert summary["verdict"].startswith("Better" if summary["better"] else "Not shown to be better")
        assert all(np.isfinite(value) for value in summary["eval"].values() if isinstance(value, float))
        if summary.get("steps"):
            assert tiny.read_metric(path, "step")[-1] == summary["steps"]
    elif path.is_dir():
        assert any(path.iterdir())
    elif path.suffix == ".jsonl":
        assert tiny.read_rows(path)
    else:
        assert path.stat().st_size


def run_shell_command(words):
    if words[0] == "preferent":
        main(words[1:])
    elif words[0] == "torchrun":
        assert words[1:5] == ["--nproc-per-node", "2", "-m", "preferent"]
        launched.call_on_two_ranks(lambda: main(words[5:]), Path.cwd())
    else:
        assert words[0] in ("pip", "make") or words[0].startswith("--")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text()) and page.stem != "benchmarks"],
    ids=lambda page: page.stem,
)
def test_examples_produce_results(page, server_url):
    blocks = BLOCK.findall(page.read_text().replace("http://localhost:8080/v1", server_url))
    create_input_runs("\n".join(code for _, code in blocks))
    namespace = {"observation": np.zeros({"control": 4, "behavior": 11}.get(page.stem, 0))}
    for language, code in blocks:
        if language == "toml":  # A random judge would rightly stop the recipe.
            Path("recipe.toml").write_text(f'{code}server = "{server_url}"\n')
        elif language == "python":
            exec(code, namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_shell_command(shlex.split(line, comments=True))
    for output_path in re.findall(r"""(?:--out |out=")([^\s"]+)""", "\n".join(code for _, code in blocks)):
        assert_has_result(Path(output_path))


def test_option_reference_is_current():
    assert (ROOT / "docs/options.md").read_text() == render_option_reference(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
