// Shows a prompt and its completions: their layout, their media and their diff.

import { createCompletions, createElement, getElement, parseServerHtml } from "./dom.js";

const MIN_PROMPT_HEIGHT_PX = 96;
const COMPLETION_HEIGHT_FRACTION = 0.3; // Of the viewport.

const container = getElement("question");

// Returns the cards of the completions.
export function showItem(question) {
  const completions = createCompletions(question);
  const expandButton = createElement("button", { id: "expand-prompt", className: "secondary" }, "Show the whole prompt");
  expandButton.onclick = expandPrompt;
  container.classList.remove("expanded");
  container.replaceChildren(...parseServerHtml(question.prompt), expandButton, completions);
  for (const card of completions.children) card.querySelector("header").append(createElement("span", { className: "rank" }));
  scrollTo(0, 0);
  return [...completions.children];
}

// Limits the prompt's height, so that the completions start on the first screen.
export function fitPrompt() {
  const [prompt, completions] = [".prompt", ".completions"].map((selector) => container.querySelector(selector));
  if (!completions) return;
  const expandButton = getElement("expand-prompt");
  expandButton.hidden = true;
  if (!prompt) return;
  prompt.style.maxHeight = "";
  if (container.classList.contains("expanded")) return;
  const visibleHeight = Math.min(completions.offsetHeight, COMPLETION_HEIGHT_FRACTION * innerHeight);
  const footerHeight = document.querySelector("footer").offsetHeight;
  const computeOverflow = () => completions.offsetTop + visibleHeight + footerHeight - innerHeight;
  if (computeOverflow() <= 0 || prompt.offsetHeight <= MIN_PROMPT_HEIGHT_PX) return;
  expandButton.hidden = false;
  prompt.style.maxHeight = `${Math.max(MIN_PROMPT_HEIGHT_PX, prompt.offsetHeight - computeOverflow())}px`;
}

// Earlier turns are unfolded only if the whole prompt then fits.
export function unfoldEarlierTurns() {
  const fold = container.querySelector(".earlier-turns");
  if (!fold || fold.querySelector("img, video")) return;
  fold.open = true;
  fitPrompt();
  fold.open = getElement("expand-prompt").hidden;
  fitPrompt();
}

function expandPrompt() {
  container.classList.add("expanded");
  fitPrompt();
}

// Resolves to whether every image and clip is visible.
export async function loadMedia() {
  const results = await Promise.all([...container.querySelectorAll("img, video")].map(loadMediaElement));
  return results.every(Boolean);
}

async function loadMediaElement(element) {
  const isVideo = element instanceof HTMLVideoElement;
  await (isVideo ? waitForFirstFrame(element) : element.decode()).catch(() => {});
  // A clip whose video codec is unsupported still loads if its audio can be decoded.
  const [width, height] = isVideo ? [element.videoWidth, element.videoHeight] : [element.naturalWidth, element.naturalHeight];
  if (width && !element.error) {
    element.style.setProperty("--aspect-ratio", width / height);
    return true;
  }
  const text = isVideo
    ? "This clip is missing, or this browser cannot decode it. H.264 and VP9 play everywhere."
    : "This image is missing, was replaced, or cannot be decoded.";
  (element.closest(".image") ?? element).replaceWith(createElement("p", { className: "media-error" }, text));
  return false;
}

function waitForFirstFrame(video) {
  return new Promise((resolve, reject) => Object.assign(video, { onloadeddata: resolve, onerror: reject }));
}

export function canShowDiff() {
  const completions = container.querySelector(".completions");
  return completions?.children.length === 2 && !completions.querySelector("img, video, .media-error");
}

// `loadDiff` resolves to the HTML of each completion. CSS hides the turns of a card that has a diff.
export async function updateDiff(isEnabled, loadDiff) {
  const cards = [...container.querySelectorAll(".completion")];
  const htmls = isEnabled && canShowDiff() ? await loadDiff() : [];
  for (const [index, card] of cards.entries()) {
    card.querySelector(".diff")?.remove();
    card.append(...parseServerHtml(htmls[index] ?? ""));
  }
}

// Returns whether an image was enlarged.
export function closeEnlargedImage() {
  const checkbox = document.querySelector(".image :checked");
  checkbox?.click();
  return checkbox !== null;
}

addEventListener("resize", fitPrompt);
container.addEventListener("click", ({ target }) => target.matches(".prompt details:not([open]) > summary") && expandPrompt());
