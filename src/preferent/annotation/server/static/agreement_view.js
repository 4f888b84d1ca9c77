// The content of the agreement dialog.

import { COMPLETION_LETTERS, createCompletions, createElement, parseServerHtml } from "./dom.js";

// On a narrow screen, each row becomes a card in which a cell shows its `data-label`.
function renderTable([header, ...rows]) {
  const renderCell = (text, index) => {
    const cell = createElement("td", {}, createElement("bdi", {}, text));
    cell.dataset.label = header[index];
    return cell;
  };
  const headerRow = createElement("tr", {}, ...header.map((text) => createElement("th", {}, text)));
  const bodyRows = rows.map((row) => createElement("tr", {}, ...row.map(renderCell)));
  return createElement("table", { className: "statistics" }, headerRow, ...bodyRows);
}

// For example "good", or "B > A = C".
function formatVote(scores) {
  if (scores.length === 1) return scores[0] ? "good" : "bad";
  const distinctScores = [...new Set(scores)].sort((first, second) => second - first);
  const getLetters = (score) => [...COMPLETION_LETTERS].filter((_, index) => scores[index] === score);
  return distinctScores.map((score) => getLetters(score).join(" = ")).join(" > ");
}

function renderVote([annotator, scores]) {
  const name = createElement("bdi", {}, annotator);
  return createElement("span", { className: "vote" }, name, " ", createElement("b", {}, formatVote(scores)));
}

function renderDisagreement(question) {
  const preview = createElement("span", { className: "preview" }, createElement("bdi", {}, question.preview || question.heading));
  const summary = createElement("summary", {}, preview, ...question.votes.map(renderVote));
  const heading = createElement("h3", { dir: "auto" }, question.heading);
  const children = [summary, heading, ...parseServerHtml(question.prompt), createCompletions(question)];
  return createElement("details", { className: "disagreement" }, ...children);
}

export function renderAgreement({ summary, tables, disagreements }) {
  const elements = [createElement("p", { className: "muted" }, summary), ...tables.map(renderTable)];
  if (disagreements.length) elements.push(createElement("h2", {}, "Your disagreements with other annotators"));
  return [...elements, ...disagreements.map(renderDisagreement)];
}
