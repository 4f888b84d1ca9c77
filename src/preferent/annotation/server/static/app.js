// The page's state and event handlers. It advances only after the server has committed a vote.

import { renderAgreement } from "./agreement_view.js";
import { HttpError, postRequest, postWithRetry } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { createForm } from "./forms.js";
import { getShortcutName, isHandledByTarget } from "./keyboard.js";
import { canShowDiff, closeEnlargedImage, fitPrompt, loadMedia, showItem, unfoldEarlierTurns, updateDiff } from "./question_view.js";
import * as statusView from "./status_view.js";
import { VoteGate } from "./vote_gate.js";

const POLL_INTERVAL_MS = 1000;
const ANNOTATOR_STORAGE_KEY = "labeller"; // This key is persisted in annotators' browsers.

const voteGate = new VoteGate(updateControls);
let annotator = localStorage.getItem(ANNOTATOR_STORAGE_KEY);
let state = null; // The server's latest response.
let form = null;
let isBusy = false;
let isMediaReady = true;
let hasPollFailed = false;

async function dispatchAction(action, body = {}, successMessage = "") {
  if (isBusy) return;
  const isWrite = "idempotency_key" in body;
  const onRetry = () => statusView.showError(`${isWrite ? "Not saved yet: the" : "The"} server is not responding. Retrying…`);
  document.body.ariaBusy = isBusy = true;
  try {
    const nextState = await postWithRetry(action, { annotator, ...body }, onRetry);
    if (nextState.saved === false) statusView.showError("You already labeled that in another window, and that label is kept.");
    else if (successMessage) statusView.showMessage(successMessage);
    else statusView.clearError();
    applyState(nextState);
  } catch (error) {
    statusView.showError(`${isWrite ? "Not saved. " : ""}${error.message}`);
  } finally {
    document.body.ariaBusy = isBusy = false;
  }
}

function submitVote(scores, successMessage) {
  if (!state.question) return;
  if (!voteGate.isOpen) return voteGate.rejectKeyPress();
  const { id, idempotency_key, was_skipped } = state.question;
  const body = { question_id: id, idempotency_key, scores, revisit_after: was_skipped ? id : null };
  dispatchAction("vote", body, successMessage);
}

function applyState(nextState) {
  const previousState = state;
  state = nextState.run?.end_message ? { ...nextState, question: null } : nextState;
  annotator = state.annotator;
  localStorage.setItem(ANNOTATOR_STORAGE_KEY, annotator);
  if (state.guidelines !== previousState?.guidelines) statusView.showGuidelines(state);

  const { question } = state;
  getElement("name-form").hidden = true;
  getElement("page-header").hidden = getElement("controls").hidden = false;
  getElement("annotator").textContent = annotator;
  getElement("question").hidden = !question;
  getElement("empty-state").hidden = Boolean(question);
  statusView.showProgress(state);
  if (question !== previousState?.question) showQuestion(question, previousState?.question);
  if (question) return;
  statusView.showEmptyState(state);
  updateControls();
}

function showQuestion(question, previousQuestion) {
  const submit = (scores, description) => submitVote(scores, `Saved: ${description}`);
  form = question && createForm(question.completions.length, submit, updateControls);
  getElement("heading").textContent = question?.heading ?? "";
  voteGate.restart();
  const isSameItem = question?.item_id === previousQuestion?.item_id;
  if (!question) getElement("question").replaceChildren();
  else if (isSameItem) getElement("heading").animate({ opacity: [0, 1], scale: [1.15, 1] }, 300);
  else showNewItem(question);
  getElement("diff-switch").parentElement.hidden = !canShowDiff();
  updateControls();
  fitPrompt();
  if (!isSameItem) unfoldEarlierTurns();
}

// The choices stay disabled until every image and clip is visible.
async function showNewItem(question) {
  const cards = showItem(question);
  for (const [index, card] of cards.entries()) {
    card.onclick = ({ target }) => {
      const isSelection = getSelection().isCollapsed && !target.closest("summary, label, video");
      if (!isBusy && isMediaReady && isSelection) form.selectCompletion?.(index);
    };
  }
  refreshDiff();
  isMediaReady = !getElement("question").querySelector("img, video");
  if (isMediaReady) return;
  const hasLoaded = await loadMedia();
  if (!cards[0].isConnected) return;
  isMediaReady = hasLoaded;
  if (!hasLoaded) statusView.showError("An image or a clip cannot be shown. Reload the page, or skip.");
  voteGate.restart();
  updateControls();
  fitPrompt();
}

function refreshDiff() {
  const loadDiff = () => postRequest("diff", { annotator, question_id: state.question.id });
  updateDiff(getElement("diff-switch").checked, loadDiff).catch(() => statusView.showError("The diff did not load."));
}

function getChoices() {
  const choices = form?.getChoices() ?? [];
  return choices.map((choice) => ({ ...choice, disabled: choice.disabled || !isMediaReady }));
}

// A button that only waits for the vote gate keeps its color, so that it does not flicker.
function updateControls() {
  if (!state) return;
  const focusedIndex = [...getElement("choices").children].indexOf(document.activeElement);
  const buttons = getChoices().map(({ label, keys, className = "", disabled, onSelect }) => {
    const keyHint = label !== keys[0] && createElement("kbd", {}, keys[0]);
    const onclick = ({ detail, currentTarget }) => {
      if (detail) currentTarget.blur();
      if (!isBusy) onSelect();
    };
    const button = createElement("button", { className, disabled: disabled || !voteGate.isOpen, onclick }, label, " ", keyHint);
    button.classList.toggle("gated", !disabled);
    return button;
  });
  getElement("choices").replaceChildren(...buttons);
  buttons[focusedIndex]?.focus();
  for (const [index, badge] of getElement("question").querySelectorAll(".rank").entries()) {
    badge.textContent = form?.getRankLabel?.(index) ?? "";
  }
  getElement("question").classList.toggle("ranking", Boolean(form?.selectCompletion));
  getElement("undo").disabled = Boolean(state.run?.end_message) || !(state.last_idempotency_key || form?.hasSelection?.());
  getElement("skip").disabled = !state.question || !voteGate.isOpen;
  getElement("skip").classList.toggle("gated", Boolean(state.question));
}

function undoLastAction() {
  if (isBusy || getElement("undo").disabled) return;
  if (form?.undoSelection?.()) updateControls();
  else dispatchAction("undo", { idempotency_key: state.last_idempotency_key }, "Undone");
}

function skipQuestion() {
  submitVote(null, "Skipped");
}

function toggleRevisiting() {
  dispatchAction("next", { revisit_after: state.question?.was_skipped ? null : 0 });
}

function toggleGuidelines() {
  statusView.toggleGuidelines(state);
  fitPrompt();
}

function closeOverlay() {
  if (!closeEnlargedImage() && !getElement("guidelines").hidden) toggleGuidelines();
}

async function showAgreement() {
  const body = getElement("agreement-body");
  body.replaceChildren(createElement("p", { className: "muted" }, "Loading…"));
  getElement("agreement").showModal();
  const renderError = (error) => [createElement("p", {}, error.message)];
  body.replaceChildren(...(await postRequest("agreement", { annotator }).then(renderAgreement, renderError)));
}

function releaseLease() {
  if (state) postRequest("release", { annotator }).catch(() => {});
}

function showNameForm() {
  if (isBusy) return;
  releaseLease();
  state = form = null;
  for (const id of ["page-header", "controls", "question", "empty-state", "guidelines"]) getElement(id).hidden = true;
  getElement("name-form").hidden = false;
  getElement("name").value = annotator ?? "";
  getElement("name").select();
}

const GLOBAL_SHORTCUTS = {
  U: undoLastAction,
  Z: undoLastAction,
  Backspace: undoLastAction,
  S: skipQuestion,
  V: showAgreement,
  R: () => getElement("raw-switch").click(),
  D: () => canShowDiff() && getElement("diff-switch").click(),
  "?": toggleGuidelines,
  Escape: closeOverlay,
};

function findKeyHandler(name, hasModifier) {
  if (hasModifier) return name === "Z" ? undoLastAction : undefined;
  const choice = getChoices().find(({ keys, disabled }) => keys.includes(name) && !disabled);
  return choice?.onSelect ?? GLOBAL_SHORTCUTS[name];
}

function handleKeyDown(event) {
  // Key repeat is ignored, since it would label questions that the annotator has not read.
  if (!state || isBusy || event.repeat || event.altKey || getElement("agreement").open || isHandledByTarget(event)) return;
  const handler = findKeyHandler(getShortcutName(event), event.ctrlKey || event.metaKey);
  if (handler) {
    event.preventDefault();
    handler();
  }
}

// This bypasses `dispatchAction`, whose busy flag would drop key presses during a poll.
async function pollServer() {
  const previousState = state;
  if (state && !isBusy && (!state.question || state.run)) {
    const response = await postRequest(state.question ? "status" : "next", { annotator }).catch((error) => error);
    if (state === previousState && !isBusy) applyPollResponse(response);
  }
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

function applyPollResponse(response) {
  const hadFailed = hasPollFailed;
  hasPollFailed = response instanceof Error;
  if (!hasPollFailed) {
    if (hadFailed) statusView.clearError();
    applyState({ ...state, ...response });
  } else if (response instanceof HttpError) statusView.showError(response.message);
  else if (!state.run?.end_message) {
    statusView.showError(`The server is not responding: ${state.run ? "the run has ended or stopped" : "it may have stopped"}.`);
  }
}

const BUTTON_HANDLERS = {
  undo: undoLastAction,
  skip: skipQuestion,
  revisit: toggleRevisiting,
  annotator: showNameForm,
  "show-guidelines": toggleGuidelines,
  "close-guidelines": toggleGuidelines,
  "show-agreement": showAgreement,
};
for (const [id, handler] of Object.entries(BUTTON_HANDLERS)) {
  getElement(id).onclick = (event) => {
    // A clicked button would keep the focus, and take the Enter that should save a ranking.
    if (event.detail) getElement(id).blur();
    handler();
  };
}
getElement("raw-switch").onchange = fitPrompt;
getElement("diff-switch").onchange = refreshDiff;
getElement("name-form").onsubmit = (event) => {
  event.preventDefault();
  annotator = getElement("name").value;
  dispatchAction("next");
};
addEventListener("keydown", handleKeyDown);
addEventListener("pagehide", releaseLease);

if (annotator) await dispatchAction("next");
if (!state) showNameForm();
pollServer();
