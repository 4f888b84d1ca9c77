"""Reports of real, tiny runs in headless Chromium, at laptop and phone widths."""

import json
import re

import pytest
from playwright.sync_api import expect

import preferent
from preferent.errors import UserError
from tests import browser, tiny
from tests.runs.reporting.stored_runs import make_rows, write_run

pytestmark = pytest.mark.plots

LONG_NAME = "dpo_with_a_very_long_name_" * 4
MARKDOWN = "<script>alert(1)</script>\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n"


def count_letters(completions, **_):
    """A reward so small that three decimals would hide it."""
    return [1e-5 * sum(map(str.isalpha, completion[0]["content"])) for completion in completions]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model_of):
    directory = tmp_path_factory.mktemp("runs")
    options = {"model": model_of("llama"), "batch_size": 8, "precision": "fp32", "eval_fraction": 0.4}
    rows = [
        row | {"prompt": [tiny.make_user_message(MARKDOWN + row["prompt"][0]["content"])]}
        for row in tiny.make_pairs(40)
    ]
    flipped_rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    eval_path = tiny.write_rows(directory / "eval.jsonl", rows[24:])
    offline_options = options | {"eval_fraction": None, "lr": 3e-3, "max_steps": 6}
    for name, train_rows, eval_data in [
        (LONG_NAME, rows, eval_path),
        ("flipped", flipped_rows, eval_path),
        ("relabeled", flipped_rows, flipped_rows[24:]),
    ]:
        data_path = tiny.write_rows(directory / "train.jsonl", train_rows[:24])
        preferent.dpo(data=data_path, eval_data=eval_data, out=directory / name, **offline_options)
    online_options = options | {"data": rows[:20], "max_steps": 3, "max_new_tokens": 4, "group_size": 2}
    preferent.grpo(reward=count_letters, lr=1e-2, out=directory / "grpo", **online_options)

    def fail_at_step_3(completions, trainer_state, **_):
        return [1 / (trainer_state.global_step - 2)] * len(completions)

    with pytest.raises(UserError):
        preferent.grpo(reward=fail_at_step_3, out=directory / "failed", **online_options)
    control_options = {
        "env": "FrozenLake-v1",
        "max_steps": 100,
        "envs": 2,
        "eval_episodes": 6,
        "video": False,
    }
    preferent.control.sarsa(out=directory / "lake", simulator="gymnasium", **control_options)
    other_options = {"env_options": ["is_slippery=False"], "max_episode_steps": 9}
    preferent.control.sarsa(out=directory / "dry", simulator="gymnasium", **control_options | other_options)
    return directory


@pytest.fixture(scope="module")
def shared_page():
    with browser.launch_browser() as chromium:
        yield chromium.new_page()


@pytest.fixture(params=browser.VIEWPORTS)
def page(shared_page, request):
    shared_page.set_viewport_size(browser.VIEWPORTS[request.param])
    with browser.monitor_page(shared_page, ["file:"]):
        yield shared_page


@pytest.fixture
def open_report(page, runs, tmp_path):
    def write_and_open(*names):
        page.goto(preferent.report(*(runs / name for name in names), out=tmp_path / "report.html").as_uri())

    return write_and_open


def assert_readable_when_unfolded(page):
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    browser.assert_fits_viewport(page)
    browser.assert_sufficient_contrast(page)


def read_values(group):
    return [float(text) for text in group.locator(".value").all_inner_texts()]


def test_comparison_names_leader_and_lists_differences_first(page, open_report):
    open_report("flipped", LONG_NAME)
    verdict = page.locator("#comparison .verdict")
    expect(verdict).to_contain_text(f"{LONG_NAME} leads flipped")
    expect(verdict).to_contain_text(re.compile(r"a lead of [\d.]+ \([\d.]+ to [\d.]+\) on 16 shared"))
    expect(verdict).to_be_in_viewport()
    expect(page.locator("h2").first).to_have_text("Settings that differ")
    expect(page.locator("#differences th[scope=row]")).to_have_text(["data"])
    expect(page.locator("figure").first.locator(".legend li")).to_have_text(
        ["A: flipped", "B: dpo_with_a_ve…ery_long_name_"]
    )
    page.locator(".shared-rows summary").first.click()
    expect(page.locator(".shared-rows .completion", has_text="chosen").first).to_contain_text("please")
    assert_readable_when_unfolded(page)


def test_comparison_says_why_runs_cannot_be_compared(page, open_report):
    open_report("flipped", "relabeled", "grpo")
    verdicts = page.locator("#comparison .verdict")
    expect(verdicts).to_contain_text(
        ["other labels on 16 of their 16", "other metrics (accuracy and reward)"]
    )
    open_report("lake", "dry")
    expect(verdicts).to_contain_text("other environments (--env-options is not set and is_slippery=false)")
    expect(verdicts).to_contain_text("other time limits (--max-episode-steps is 100 and 9)")
    expect(page.locator("#differences tr", has_text="env_options.is_slippery")).to_contain_text("false")
    browser.assert_fits_viewport(page)


def test_held_out_rows_are_rendered_by_gain_and_defaults_are_folded(page, runs):
    page.goto((runs / LONG_NAME / "report.html").as_uri())
    lines = (runs / LONG_NAME / "held-out-results.jsonl").read_text().splitlines()[1:]
    gains = sorted((json.loads(line)["gain"] for line in lines), reverse=True)
    gained, lost = page.locator(".held-out .samples").all()
    assert read_values(gained) == pytest.approx(gains[:8], abs=1e-3)
    assert read_values(lost)[0] == pytest.approx(gains[-1], abs=1e-3)
    row = gained.locator(".sample").first
    row.locator("summary").click()
    expect(row.get_by_role("table")).to_be_visible()
    expect(row.locator(".prompt")).to_contain_text("<script>alert(1)</script>")
    page.locator(".held-out .switch").click()
    assert MARKDOWN in row.locator(".prompt").inner_text()
    for name, is_visible in (("lr", True), ("warmup", False), ("beta", False), ("token_budget", False)):
        expect(page.locator("#settings th").get_by_text(name, exact=True)).to_be_visible(visible=is_visible)
    assert page.locator("script").count() == 0
    assert_readable_when_unfolded(page)


def test_online_run_shows_small_gain_and_completions_by_step_and_reward(page, open_report, runs):
    open_report("grpo")
    gain = float(re.search(r"a gain of (\S+)", page.locator(".verdict").inner_text())[1])
    assert gain == pytest.approx(tiny.read_summary(runs / "grpo")["eval"]["reward_gain"], rel=0.01)
    steps = page.locator(".rollouts .step")
    expect(steps.locator("> summary")).to_contain_text(["Step 1", "Step 2", "Step 3"])
    steps.first.locator("> summary").click()
    entries = [entry for entry in tiny.read_rows(runs / "grpo/completions.jsonl") if entry["step"] == 1]
    expected_rewards = sorted((entry["reward"] for entry in entries), reverse=True)
    assert read_values(steps.first) == pytest.approx(expected_rewards, rel=0.01)
    assert_readable_when_unfolded(page)


def test_failed_run_says_at_which_step_and_why(page, open_report):
    open_report("failed")
    expect(page.locator(".verdict")).to_contain_text("Failed after step 2 of 3")
    expect(page.locator(".verdict")).to_contain_text("ZeroDivisionError")
    browser.assert_fits_viewport(page)


def test_axis_shows_true_values_of_narrow_and_sparse_series(page, open_report, tmp_path):
    metrics = [{"step": step, "loss": 500 + step * 1e-5} for step in range(1, 301)]
    metrics += [
        {"step": 100, "eval/loss": 500.001},
        {"step": 300, "eval/loss": 500.002, "loss": float("nan")},
    ]
    open_report(write_run(tmp_path / "sparse", metrics=metrics))
    figure = page.locator("figure")
    expect(figure.locator(".legend li")).to_have_text(["loss", "eval/loss (held out)"])
    expect(figure.locator(".y-tick")).to_have_text(["500.000", "500.001", "500.002", "500.003"])
    expect(figure.locator("circle")).to_have_count(2)
    point, tick = (
        figure.locator("circle").last.bounding_box(),
        figure.get_by_text("500.002", exact=True).bounding_box(),
    )
    assert point["y"] + point["height"] / 2 == pytest.approx(tick["y"] + tick["height"] / 2, abs=3)


def test_many_runs_fit_and_every_color_has_sufficient_contrast(page, open_report, tmp_path):
    open_report(
        *(write_run(tmp_path / f"{LONG_NAME}{seed}", make_rows([seed] * 6), seed=seed) for seed in range(8))
    )
    expect(page.locator(".headline")).to_have_text(f"{LONG_NAME}7 leads each of the other 7 runs.")
    assert_readable_when_unfolded(page)
