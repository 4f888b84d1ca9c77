"""Headless Chromium for the tests of the annotation page and the report."""

import shutil
from contextlib import contextmanager

VIEWPORTS = {"laptop": {"width": 1280, "height": 720}, "phone": {"width": 360, "height": 700}}
# These turn off Chromium's background network traffic.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Returns each visible text whose contrast with its background is below the 4.5:1 of WCAG AA.
_FIND_LOW_CONTRAST_TEXT = """() => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const computeLuminance = (colors) => {
    for (const color of colors) Object.assign(context, { fillStyle: color }).fillRect(0, 0, 1, 1);
    const linearize = (value) => (value <= 10 ? value / 3294 : (value / 269 + 0.0521) ** 2.4);
    const [red, green, blue] = [...context.getImageData(0, 0, 1, 1).data].map(linearize);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const hasText = (node) => node.nodeType === Node.TEXT_NODE && node.data.trim();
  const elements = [...document.querySelectorAll("body *:not(:disabled, :disabled *)")];
  return elements.filter((element) => {
    if (!element.checkVisibility() || ![...element.childNodes].some(hasText)) return false;
    const backgrounds = [];
    for (let node = element; node; node = node.parentElement) {
      backgrounds.unshift(getComputedStyle(node).backgroundColor);
    }
    const color = getComputedStyle(element)[element instanceof SVGElement ? "fill" : "color"];
    const ratio = computeLuminance(backgrounds) / computeLuminance([...backgrounds, color]);
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((element) => element.textContent);
}"""


@contextmanager
def launch_browser():
    """Playwright runs an event loop in this thread, so use this in a fixture of at most module scope."""
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "The page's tests need Chromium on PATH. On Debian: apt-get install chromium"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@contextmanager
def monitor_page(page, allowed_prefixes):
    """Fail on a JavaScript error, a blocked resource, or a request outside `allowed_prefixes`."""
    errors, urls = [], []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: "Content Security" in message.text and errors.append(message.text),
        "request": lambda request: urls.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    page.goto("about:blank")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not errors
    assert [url for url in urls if not url.startswith((*allowed_prefixes, "data:"))] == []


def assert_fits_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def assert_sufficient_contrast(page):
    for color_scheme in ("dark", "light"):
        page.emulate_media(color_scheme=color_scheme)
        assert page.evaluate(_FIND_LOW_CONTRAST_TEXT) == []
