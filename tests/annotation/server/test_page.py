"""The page in headless Chromium, at laptop and phone widths, driven by a script."""

import io
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image
from playwright.sync_api import expect

import preferent
from preferent.annotation import collection
from preferent.annotation.server import runner
from preferent.annotation.server.runner import serve_store
from preferent.data import media
from preferent.data.label_store.records import Question
from preferent.data.label_store.store import LabelStore
from tests import browser, tiny
from tests.annotation.scripted import (
    make_unlabeled_pairs,
    score_rudeness,
    submit_votes,
    write_ball_media,
)

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> &amp;"
# Model-written rows, by the tag that starts the last user message.
HARD_ROWS = {
    f"T{index + 1}": row
    for index, row in enumerate(tiny.read_rows(Path(__file__).parents[1] / "hard-to-display.jsonl"))
}


@pytest.fixture(scope="module")
def shared_page():
    with browser.launch_browser() as chromium:
        yield chromium.new_page()


@pytest.fixture(params=browser.VIEWPORTS)
def page(shared_page, request):
    shared_page.set_viewport_size(browser.VIEWPORTS[request.param])
    with browser.monitor_page(shared_page, ["http://127.0.0.1:"]):
        yield shared_page
        shared_page.evaluate("localStorage.clear()")  # A later server may get the same port.


@pytest.fixture
def open_rows(page, build_store):
    """A function that serves a dataset until the test ends, opens its page, and returns its store."""
    with ExitStack() as stack:

        def serve_and_open(data, **options):
            store = build_store(data, **options)
            open_page(page, stack.enter_context(serve_store(store, port=0)))
            return store

        yield serve_and_open


def open_page(page, url):
    page.goto(url)
    enter_name(page, "scripted")


def enter_name(page, name):
    page.get_by_label("Your name").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#annotator")).to_have_text(name)
    expect(page.locator("#count")).to_be_visible()


def wait_until_ready(page):
    expect(page.locator("#choices button:enabled").first).to_be_visible()


def press_key(page, key, expected_vote_count):
    wait_until_ready(page)
    page.keyboard.press(key)
    expect(page.locator("#count")).to_contain_text(f"· {expected_vote_count} by you")


def skip_question(page):
    completions = page.locator("#question .completions").element_handle()
    page.locator("#skip").click()
    page.wait_for_function("element => !element.isConnected", arg=completions)


def find_card(page, text):
    return page.locator("#question .completion", has_text=text)


def find_completion_key(page, word):
    """Return the keyboard shortcut of the first completion that contains `word`."""
    texts = page.locator("#question .completion").all_inner_texts()
    return next(key for key, text in zip("abcdefghi", texts, strict=False) if word in text)


def read_style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def write_media_rows(directory, make_completion, names, count=1):
    completions = dict(zip(("response_a", "response_b"), map(make_completion, names), strict=True))
    rows = [{"prompt": f"Red ball {index}"} | completions for index in range(count)]
    return tiny.write_rows(directory / "balls.jsonl", rows)


def test_markdown_code_white_space_and_direction(page, open_rows):
    open_rows([HARD_ROWS[tag] for tag in ("T1", "T2", "T3", "T4", "T7")])
    card = find_card(page, "Comparison")
    expect(card.get_by_role("cell", name="48,000")).to_be_visible()
    assert "|" not in card.inner_text()
    assert page.locator("main a").count() == 0
    browser.assert_fits_viewport(page)
    page.get_by_label("Raw").check()
    assert HARD_ROWS["T1"]["response_a"] in card.inner_text()
    expect(card.get_by_role("table")).to_be_hidden()
    page.keyboard.press("r")

    skip_question(page)
    expected_texts = {HARD_ROWS["T2"][key].rstrip() for key in ("response_a", "response_b")}
    assert set(page.locator(".completion pre").all_inner_texts()) == expected_texts

    skip_question(page)
    code = find_card(page, "mid").locator("pre").first
    assert read_style(code, "whiteSpace") == "pre" and "monospace" in read_style(code, "fontFamily")
    expect(find_card(page, "bisect")).to_contain_text("<script>alert(1)</script> <b>bold</b>")
    browser.assert_fits_viewport(page)
    wait_until_ready(page)
    code.click()
    page.keyboard.press("ArrowRight")  # It scrolls the code, and is not a vote.
    page.wait_for_function("element => element.scrollLeft > 0", arg=code.element_handle())

    skip_question(page)
    assert read_style(page.locator(".completion pre"), "direction") == "ltr"
    assert {read_style(text, "direction") for text in page.locator("#question .text p").all()} == {"rtl"}

    skip_question(page)
    expect(find_card(page, "(empty)")).to_be_visible()
    browser.assert_fits_viewport(page)
    expect(page.locator("#count")).to_contain_text("0 by you")


def test_tool_results_are_tied_to_calls_and_details_fold(page, open_rows):
    open_rows([HARD_ROWS["T6"] | {"cut": [False, True]}])
    for city, temperature in (("Paris", 12), ("Rome", 28)):
        result = page.locator(".prompt .tool-call", has_text=city).locator(".output")
        expect(result).to_have_text(f'{{"temp": {temperature}}}')
    card = find_card(page, "write_file")
    assert "def main():\n    for city" in card.locator("pre").inner_text()
    expect(card).to_be_in_viewport()
    expect(card.locator(".truncated")).to_have_count(0)
    expect(find_card(page, "Paris is 28").locator(".truncated")).to_be_visible()
    for selector, text in ((".reasoning", "Write the file."), (".tools", "Does get_weather")):
        expect(page.get_by_text(text)).to_be_hidden()
        page.locator(f"{selector} > summary").click()
        expect(page.get_by_text(text)).to_be_visible()
    browser.assert_fits_viewport(page)
    browser.assert_sufficient_contrast(page)


def test_completions_start_on_first_screen_and_diff_marks_their_difference(page, open_rows):
    paragraphs = "\n\n".join(f"Paragraph {index} is about the tides." for index in range(40))
    turns = [tiny.make_user_message(paragraphs), tiny.make_assistant_message("Earlier completion")]
    completions = {
        key: [tiny.make_assistant_message(paragraphs.replace("20 is about the tides", f"20 is about {word}"))]
        for key, word in (("response_a", "please"), ("response_b", "nothing"))
    }
    open_rows(
        [{"prompt": [*turns, tiny.make_user_message(f"{paragraphs} End.")]} | completions],
        guidelines=paragraphs,
    )
    first_line = page.locator(".completion p").first.bounding_box()
    assert first_line["y"] + first_line["height"] < page.locator("footer").bounding_box()["y"]
    expect(page.get_by_text("Earlier completion")).to_be_hidden()
    page.get_by_role("button", name="Show the whole prompt").click()
    assert page.locator(".prompt").evaluate("element => element.scrollHeight === element.clientHeight")
    page.locator(".earlier-turns > summary").click()
    expect(page.get_by_text("Earlier completion")).to_be_visible()

    page.get_by_label("Diff").check()
    for word in ("please", "nothing"):
        expect(find_card(page, word).locator("mark")).to_have_text([word])
    page.keyboard.press("d")
    expect(page.locator("mark")).to_have_count(0)


def test_transparent_image_is_visible_and_enlarges(page, open_rows, tmp_path):
    for color in ("white", "black"):
        image = Image.new("RGBA", (40, 30))
        image.paste(color, (10, 10, 30, 20))
        image.save(tmp_path / f"{color}.png")
    open_rows(write_media_rows(tmp_path, media.make_image_completion, ["white.png", "black.png"]))
    wait_until_ready(page)
    for image in page.locator(".completion img").all():
        pixels = Image.open(io.BytesIO(image.screenshot())).convert("L")
        assert abs(pixels.getpixel((pixels.width // 2, pixels.height // 2)) - pixels.getpixel((12, 12))) > 60
    width = image.bounding_box()["width"]
    image.click()
    assert image.bounding_box()["width"] > 1.5 * width
    page.keyboard.press("Escape")
    assert image.bounding_box()["width"] == width


@pytest.mark.parametrize(
    ("make_completion", "suffix", "frame_count", "page"),
    [
        (media.make_image_completion, "png", 1, "laptop"),
        (media.make_clip_completion, "gif", 4, "phone"),
        *[(media.make_clip_completion, "webm", 4, viewport) for viewport in browser.VIEWPORTS],
    ],
    indirect=["page"],
)
def test_media_votes_match_rendered_content(page, open_rows, tmp_path, make_completion, suffix, frame_count):
    names = [
        write_ball_media(tmp_path / f"{color}.{suffix}", color, frame_count).name for color in ("blue", "red")
    ]
    store = open_rows(write_media_rows(tmp_path, make_completion, names, count=3))
    for vote_count in range(1, 4):
        wait_until_ready(page)
        left_media = page.locator(".completion img, .completion video").first
        if suffix == "webm":
            assert left_media.evaluate("video => video.controls && video.loop && !video.paused")
        screenshot = Image.open(io.BytesIO(left_media.screenshot())).convert("RGB")
        red, _, blue = screenshot.reduce(1000).getpixel((0, 0))
        press_key(page, "ArrowLeft" if red > blue else "ArrowRight", vote_count)
    result = preferent.labels.export(store.path, out=tmp_path / "elsewhere" / "labels.jsonl")
    assert [row["chosen"] for row in tiny.read_rows(result.out)] == [make_completion(f"../red.{suffix}")] * 3


def test_loading_or_undecodable_media_blocks_vote(page, open_rows, tmp_path):
    inputs = "-f lavfi -i color=red:size=64x64:duration=0.1 -f lavfi -i sine=duration=0.1"
    codecs = "-c:v libx265 -preset ultrafast -x265-params log-level=none -c:a aac -loglevel error"
    subprocess.run([get_ffmpeg_exe(), *inputs.split(), *codecs.split(), tmp_path / "hevc.mp4"], check=True)
    write_ball_media(tmp_path / "red.png", "red")
    delayed_routes = []
    page.route("**/*.png", lambda route: delayed_routes.append(route), times=1)
    store = open_rows(write_media_rows(tmp_path, media.make_clip_completion, ["hevc.mp4", "red.png"]))

    def assert_vote_is_blocked():
        expect(page.locator("#skip")).to_be_enabled()
        expect(page.locator("#choices button:disabled")).to_have_count(3)
        page.keyboard.press("a")

    assert_vote_is_blocked()
    delayed_routes[0].continue_()
    expect(page.locator("#message")).to_contain_text("cannot be shown")
    expect(find_card(page, "cannot decode")).to_be_visible()
    assert_vote_is_blocked()
    skip_question(page)
    assert (store.get_progress().labeled_count, store.get_progress().skip_count) == (0, 1)


def test_skips_are_counted_apart_and_can_be_revisited(page, open_rows):
    store = open_rows(make_unlabeled_pairs(3))
    skip_question(page)
    press_key(page, "a", 1)
    skip_question(page)
    expect(page.locator("#count")).to_have_text("1 of 3 · 1 by you")
    expect(page.get_by_text("Only skipped questions are left")).to_be_visible()
    page.get_by_role("button", name="Revisit 2 skipped").click()
    expect(page.locator(".prompt")).to_have_text("Q0")
    skip_question(page)
    expect(page.locator(".prompt")).to_have_text("Q2")
    press_key(page, "a", 2)
    expect(page.get_by_role("button", name="Revisit 1 skipped")).to_be_visible()
    assert [label.question.prompt for label in store.iterate_labels()] == ["Q1", "Q2"]


def test_corrected_data_leaves_queue_while_page_is_open(page, open_rows, build_store, tmp_path):
    names = [write_ball_media(tmp_path / f"{color}.png", color).name for color in ("red", "blue")]
    data_path = write_media_rows(tmp_path, media.make_image_completion, names, count=3)
    store = open_rows(data_path, attributes=("rde", "round"))
    press_key(page, "a", 1)
    write_ball_media(tmp_path / "red.png", "green")
    build_store(write_media_rows(tmp_path, media.make_image_completion, names), attributes=("red",))
    page.reload()
    expect(page.locator("#count")).to_have_text("0 of 1 · 1 by you")
    expect(page.locator("#heading")).to_contain_text("Red")
    write_ball_media(tmp_path / "red.png", "red")
    assert [label.question.attribute for label in store.iterate_labels()] == ["rde"]


def test_burst_of_key_presses_labels_one_question(page, open_rows):
    store = open_rows(make_unlabeled_pairs(3))
    wait_until_ready(page)
    # The page's clock is simulated, so that a busy machine cannot stretch the gaps.
    page.evaluate(
        """async () => {
          const realSetTimeout = setTimeout;
          let [now, timers] = [0, new Map()];
          performance.now = () => now;
          setTimeout = (callback, delay) => timers.set(callback, now + delay) && callback;
          clearTimeout = (callback) => timers.delete(callback);
          for (let index = 0; index < 6; index++) {
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "a", bubbles: true }));
            while (document.body.ariaBusy === "true") await new Promise((resolve) => realSetTimeout(resolve));
            now += 120;
            for (const [callback, time] of timers) if (time <= now && timers.delete(callback)) callback();
          }
        }"""
    )
    assert store.get_settings().vote_count == 1


def test_keys_work_under_any_layout(page, open_rows):
    # Russian, Arabic, an input method, AZERTY's digit 1, and AZERTY's A, which is at the position of Q.
    keys = [("ф", "KeyA"), ("لا", "KeyB"), ("Process", "KeyT"), ("&", "Digit1"), ("a", "KeyQ")]
    store = open_rows(make_unlabeled_pairs(len(keys)))
    for vote_count, (key, code) in enumerate(keys, 1):
        wait_until_ready(page)
        page.locator("body").dispatch_event("keydown", {"key": key, "code": code})
        expect(page.locator("#count")).to_contain_text(f"· {vote_count} by you")
    votes = [label.votes[0] for label in store.iterate_labels()]
    assert [vote.get_preference(*vote.display_order) for vote in votes] == [1, 0, 0.5, 1, 1]


def test_guidelines_open_for_each_new_name_and_close_in_place(page, open_rows):
    open_rows(make_unlabeled_pairs(3), guidelines="请选择更准确的回答。")
    guidelines = page.locator("#guidelines")
    expect(guidelines).to_contain_text("请选择更准确的回答。")
    guidelines.get_by_role("button", name="Close").click()
    for name, is_visible in (("علی\u200cرضا", True), ("scripted", False)):
        page.locator("#annotator").click()
        enter_name(page, name)
        expect(guidelines).to_be_visible(visible=is_visible)


def test_ranking_with_tie_is_saved_per_attribute(page, open_rows):
    metals = ["gold", "silver", "bronze", "tin"]
    store = open_rows([{"prompt": "Q", "responses": metals}], attributes=("valuable", "light"))
    for vote_count, heading, ranking in [(1, "Valuable", metals), (2, "Light", metals[::-1])]:
        expect(page.locator("#heading")).to_contain_text(heading)
        first, second, third, fourth = (find_completion_key(page, metal) for metal in ranking)
        for key in [fourth, "u", first, second, third, "t"]:
            page.keyboard.press(key)
        press_key(page, "Enter", vote_count)
    votes = [
        dict(zip(label.question.completions, label.votes[0].scores, strict=True))
        for label in store.iterate_labels()
    ]
    assert [[scores[metal] for metal in metals] for scores in votes] == [[4, 3, 3, 0], [0, 3, 3, 4]]


def test_pointwise_vote_can_be_undone_after_reload(page, open_rows):
    store = open_rows([{"prompt": "Q", "completion": "long" * 200}])
    press_key(page, "g", 1)
    page.reload()
    expect(page.get_by_text("All done")).to_be_visible()
    page.keyboard.press("u")
    expect(page.get_by_role("button", name="Bad")).to_be_in_viewport()
    page.get_by_role("button", name="Bad").click()
    expect(page.get_by_text("All done")).to_be_visible()
    assert [label.good_fraction for label in store.iterate_labels()] == [0]


def test_agreement_view_fits_escapes_markup_and_counts_pair_once(page, open_rows):
    row = {"prompt": MARKUP, "response_a": f"please {MARKUP}", "response_b": "no"}
    store = open_rows([row], overlap=2, guidelines=MARKUP, attributes=("kind", "true"))
    assert page.locator("main").inner_text().count(MARKUP) == 3
    submit_votes(store, "<i>script</i>" + "x" * 40, score_rudeness)
    for vote_count in (1, 2):
        press_key(page, find_completion_key(page, "please"), vote_count)
    page.keyboard.press("v")
    dialog = page.locator("dialog")
    expect(dialog.locator(".disagreement").first).to_contain_text("<i>script</i>")
    dialog.locator(".disagreement > summary").first.click()
    # Wilson's interval for one pair, although it has two votes.
    position_bias = dialog.locator("tr", has_text="scripted").locator("td").last.inner_text()
    assert position_bias in ("100% (21% to 100%)", "0% (0% to 79%)")
    assert dialog.evaluate("element => element.scrollWidth === element.clientWidth")
    assert page.locator("body script, img[src=x], i").count() == 0
    assert page.title() != "run"


def test_page_shows_total_of_waiting_run_and_its_end(page, tmp_path):
    with LabelStore(tmp_path / "run.labels") as store, ExitStack() as run, ThreadPoolExecutor(1) as pool:
        store.add_questions([Question("0", "Q0", ["a", "b"])])
        options = {"action": "Label", "expected_count": 24, "end_message": "The run has ended"}
        open_page(page, run.enter_context(collection.serve_questions(store, 0, **options)))
        press_key(page, "a", 1)
        expect(page.get_by_text("1 of 24, more are coming")).to_be_visible()
        store.add_questions([Question("1", "Q1", ["a", "b"])])
        expect(page.locator(".prompt")).to_have_text("Q1")
        pool.submit(run.close)
        expect(page.get_by_role("heading", name="The run has ended")).to_be_visible()
        expect(page.locator("#question")).to_be_hidden()


def test_page_retries_vote_until_server_returns(page, build_store):
    store = build_store(make_unlabeled_pairs(2))
    with serve_store(store, port=0) as url:
        open_page(page, url)
        wait_until_ready(page)
    page.keyboard.press("a")
    expect(page.locator("#message")).to_contain_text("Not saved yet")
    expect(page.locator(".prompt")).to_have_text("Q0")
    with serve_store(store, port=urlsplit(url).port):
        expect(page.locator("#count")).to_contain_text("· 1 by you")
    assert store.get_settings().vote_count == 1


def test_restart_behind_token_link_reports_unsaved_vote_and_resumes(page, build_store, monkeypatch):
    class PublicAddress:
        is_loopback = is_unspecified = False

    # The server treats its address as public, and still listens on loopback.
    monkeypatch.setattr(runner, "ip_address", lambda _: PublicAddress)
    store = build_store(make_unlabeled_pairs(2))
    with serve_store(store, port=0) as old_url:
        open_page(page, old_url)
        press_key(page, "a", 1)
        wait_until_ready(page)
    page.keyboard.press("a")
    with serve_store(store, port=urlsplit(old_url).port) as new_url:
        assert new_url != old_url
        expect(page.locator("#message")).to_contain_text("Not saved. This link is incomplete, or expired")
        assert store.get_settings().vote_count == 1
        page.goto(new_url)
        expect(page.locator(".prompt")).to_have_text("Q1")
        press_key(page, "a", 2)
    assert [label.votes[0].annotator for label in store.iterate_labels()] == ["scripted"] * 2


@pytest.mark.parametrize("page", ["laptop"], indirect=True)
def test_keyboard_labels_train_reward_model(page, open_rows, model, tmp_path):
    rows = [
        {"prompt": row["prompt"], "response_a": row["rejected"], "response_b": row["chosen"]}
        for row in tiny.make_pairs(15)
    ]
    store = open_rows(rows)
    for vote_count in range(1, 15):
        press_key(page, find_completion_key(page, "please"), vote_count)
    press_key(page, "t", 15)
    exported_rows = tiny.read_rows(preferent.labels.export(store.path, out=tmp_path / "labels.jsonl").out)
    assert sorted(row.get("preference", 1) for row in exported_rows) == [0.5] + [1] * 14
    assert {row["labeller"] for row in exported_rows} == {"scripted"}
    options = {"lr": 3e-3, "epochs": 15, "precision": "fp32", "out": tmp_path / "run"}
    summary = preferent.reward(model=model, data=store.path, eval_data=tiny.make_pairs(56)[16:], **options)
    assert summary["eval"]["accuracy"] >= 0.9
