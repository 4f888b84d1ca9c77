import re
import signal

import pytest
from filelock import FileLock
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import preferent
from preferent.errors import ConfigError, Interrupted, RunDirectoryError, UserError
from preferent.runs.held_out import HeldOutRow, describe_content
from preferent.runs.summary import Summary
from tests import tiny
from tests.runs.reporting.stored_runs import write_run


@pytest.mark.plots
@pytest.mark.parametrize(
    ("command", "metric_name"), [("sft", "loss per token"), ("reward", "accuracy"), ("kto", "AUC")]
)
def test_paired_values_equal_metrics_of_summaries(train, tmp_path, capsys, command, metric_name):
    runs = [
        train(command, name, lr=lr, eval_fraction=0.4, max_steps=2)
        for name, lr in (("low", 1e-5), ("high", 1e-2))
    ]
    html = preferent.report(*runs, out=tmp_path / "comparison.html").read_text()
    finding = capsys.readouterr().err.splitlines()[-1]
    values = re.search(rf"the {metric_name} is (\S+) against (\S+),", finding).groups()
    for name, value in zip(re.findall(r"\b(?:low|high)\b", finding), values, strict=False):
        expected = tiny.read_summary(tmp_path / name)["eval"][metric_name.split()[0].lower()]
        assert float(value) == pytest.approx(expected, abs=1e-3)
    assert ("held-out calibration" in html) == (command == "reward")
    with pytest.raises(RunDirectoryError, match="is not a report"):
        preferent.report(*runs, out=runs[0] / "config.json")


def test_report_tells_running_stopped_and_killed_runs_apart(train, stop_after, tmp_path):
    def read_report():
        return preferent.report(tmp_path / "run", out=tmp_path / "report.html").read_text()

    stop_after(1, signal.SIGTERM)
    with pytest.raises(Interrupted):
        train("sft", max_steps=4)
    assert "Stopped at step 2 of 4: It received SIGTERM." in read_report()
    (tmp_path / "run/stop.json").unlink()
    assert "Stopped at step 2 of 4: It recorded no cause" in read_report()
    with FileLock(tmp_path / "run/.lock"), (tmp_path / "run/metrics.jsonl").open("a") as file:
        print('{"step": 3, "lo', end="", file=file, flush=True)
        assert "Running, at step 2 of 4." in read_report()


def test_failure_before_first_step_is_reported_and_does_not_block_corrected_command(train, tmp_path):
    options = {"max_steps": 1, "max_new_tokens": 2, "group_size": 2}
    with pytest.raises(UserError):
        train("grpo", reward=lambda completions, **_: 1 / 0, **options)
    html = preferent.report(tmp_path / "run", out=tmp_path / "report.html").read_text()
    assert "Failed at or before step 1 of 1" in html and "ZeroDivisionError" in html
    run_directory = train("grpo", reward=lambda completions, **_: [0] * len(completions), seed=1, **options)
    assert not (run_directory / "stop.json").exists()


def test_report_embeds_prompt_images_and_whole_episodes(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "sum 3"},
    ]
    example = {"prompt": "Q", "before": "", "after": "", "after_episode": {"messages": messages, "reward": 1}}
    example["images"] = ["data:image/jpeg;base64,AAAA", "https://example.invalid/a.jpg"]
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    prompt = [{"role": "user", "content": [{"type": "image", "path": str(tmp_path / "a.png")}]}]
    rows = [HeldOutRow("0", "0", 1, 1, content=describe_content(prompt, {"after": "x"}))]
    run_directory = write_run(tmp_path / "run", rows, summary={"examples": [example]})
    html = preferent.report(run_directory, out=tmp_path / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{16})', html) == ["data:image/jpeg;"] * 2
    assert re.search(r'class="tool-call".*add.*class="tool-result".*sum 3', html, re.DOTALL)


def test_printed_summary_contains_no_control_characters(tmp_path):
    examples = [{"prompt": "\x1b[2J", "before": "\x07", "after": "a\rb"}]
    assert str(Summary({"verdict": "", "examples": examples}, tmp_path)).replace("\n", "").isprintable()


def test_tracker_receives_metrics_and_unknown_tracker_is_rejected(train):
    run_directory = train("sft", tracker=("tensorboard",))
    events = EventAccumulator(str(run_directory / "trackers" / "preferent")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(tiny.read_metric(run_directory))
    with pytest.raises(ConfigError, match="--tracker board is unknown"):
        train("sft", "other", tracker=("board",))
