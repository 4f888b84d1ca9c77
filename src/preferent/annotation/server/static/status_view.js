// Progress, guidelines, messages, and the notice that replaces a question.

import { getElement, parseServerHtml } from "./dom.js";

const MESSAGE_DURATION_MS = 1500;

let messageTimer;

export function showMessage(text) {
  showError(text);
  getElement("message").className = "";
  messageTimer = setTimeout(() => (getElement("message").textContent = ""), MESSAGE_DURATION_MS);
}

export function showError(text) {
  clearTimeout(messageTimer);
  Object.assign(getElement("message"), { textContent: text, className: "error" });
}

export function clearError() {
  if (getElement("message").className === "error") showMessage("");
}

// A run adds its questions gradually, and reports how many there will be.
const getTotal = ({ progress, run }) => Math.max(progress.required_votes, run?.expected_count ?? 0);
const formatTotals = (state) => `${state.progress.vote_count.toLocaleString()} of ${getTotal(state).toLocaleString()}`;

export function showProgress(state) {
  const { vote_count, annotator_vote_count, annotator_skip_count } = state.progress;
  getElement("count").textContent = `${formatTotals(state)} · ${annotator_vote_count.toLocaleString()} by you`;
  Object.assign(getElement("progress"), { max: getTotal(state) || 1, value: vote_count });
  const isRevisiting = Boolean(state.question?.was_skipped);
  getElement("revisit").textContent = isRevisiting ? "Leave skipped" : `Revisit ${annotator_skip_count.toLocaleString()} skipped`;
  getElement("revisit").hidden = !annotator_skip_count || Boolean(state.run?.end_message);
}

function describeEmptyState(state) {
  const { progress, run } = state;
  if (run?.end_message) return [run.end_message, "Your labels are saved. You can close this page."];
  if (state.leased_to_others) return ["Others have the remaining questions", "Any that they leave will appear here."];
  if (getTotal(state) > progress.required_votes) {
    return [`${formatTotals(state)}, more are coming`, "The run is preparing the next questions, which will appear here."];
  }
  if (progress.annotator_skip_count) return ["Only skipped questions are left", "You can revisit them at the top of the page."];
  const text = "New questions will appear here automatically.";
  return progress.annotator_vote_count ? ["All done", `Your labels are saved. ${text}`] : ["Nothing to label", text];
}

export function showEmptyState(state) {
  [getElement("empty-state-title").textContent, getElement("empty-state-text").textContent] = describeEmptyState(state);
}

// The guidelines stay open until this annotator has closed this version of them.
const getStorageKey = (annotator) => `guidelines read by ${annotator.toLowerCase()}`;

export function showGuidelines({ annotator, guidelines }) {
  getElement("guidelines-text").replaceChildren(...parseServerHtml(guidelines));
  getElement("show-guidelines").hidden = !guidelines;
  getElement("guidelines").hidden = !guidelines || localStorage.getItem(getStorageKey(annotator)) === guidelines;
}

export function toggleGuidelines({ annotator, guidelines }) {
  const panel = getElement("guidelines");
  panel.hidden = !guidelines || !panel.hidden;
  localStorage.setItem(getStorageKey(annotator), panel.hidden ? guidelines : "");
  if (!panel.hidden) scrollTo(0, 0);
}
