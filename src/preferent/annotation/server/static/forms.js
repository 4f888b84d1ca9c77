// The form of each question type. `getChoices` lists its buttons with their keyboard shortcuts, and
// `submit(scores, description)` receives a score for each completion, in display order.

import { COMPLETION_LETTERS } from "./dom.js";

const RANK_LABELS = ["1st", "2nd", "3rd", "4th", "5th", "6th", "7th", "8th", "9th"];
const TIE_KEYS = ["T", "="];

const getCompletionKeys = (index) => [COMPLETION_LETTERS[index], `${index + 1}`];

function createPointwiseForm(submit) {
  return {
    getChoices: () => [
      { label: "Good", keys: ["G", "1", "ArrowLeft"], className: "good", onSelect: () => submit([1], "good") },
      { label: "Bad", keys: ["B", "2", "ArrowRight"], className: "bad", onSelect: () => submit([0], "bad") },
    ],
  };
}

function createPairwiseForm(submit) {
  return {
    getChoices: () => [
      {
        label: "A is better",
        keys: [...getCompletionKeys(0), "ArrowLeft"],
        className: "primary",
        onSelect: () => submit([1, 0], "A"),
      },
      { label: "Tie", keys: TIE_KEYS, onSelect: () => submit([0, 0], "a tie") },
      {
        label: "B is better",
        keys: [...getCompletionKeys(1), "ArrowRight"],
        className: "primary",
        onSelect: () => submit([0, 1], "B"),
      },
    ],
  };
}

function createRankingForm(completionCount, submit, onChange) {
  const indices = [...Array(completionCount).keys()];
  const selections = []; // Best first. `isTied` ties a selection with the previous one.

  // Returns the zero-based rank, or -1 for a completion that is not selected.
  const getRank = (index) => {
    let rank = selections.findIndex((selection) => selection.index === index);
    while (rank > 0 && selections[rank].isTied) rank -= 1;
    return rank;
  };
  const getScore = (index) => (getRank(index) < 0 ? 0 : completionCount - getRank(index));
  const selectCompletion = (index) => {
    if (getRank(index) < 0) selections.push({ index, isTied: false });
    onChange();
  };
  const toggleTie = () => {
    selections.at(-1).isTied = !selections.at(-1).isTied;
    onChange();
  };

  return {
    selectCompletion,
    undoSelection: () => selections.pop(),
    hasSelection: () => selections.length > 0,
    getRankLabel: (index) => RANK_LABELS[getRank(index)] ?? "",
    getChoices: () => [
      ...indices.map((index) => ({
        label: COMPLETION_LETTERS[index],
        keys: getCompletionKeys(index),
        className: "rank-choice",
        disabled: getRank(index) >= 0,
        onSelect: () => selectCompletion(index),
      })),
      {
        label: selections.at(-1)?.isTied ? "Untie" : "Tie last two",
        keys: TIE_KEYS,
        disabled: selections.length < 2,
        onSelect: toggleTie,
      },
      {
        label: selections.length && selections.length < completionCount - 1 ? "Save, rest tied" : "Save",
        keys: ["Enter"],
        className: "primary",
        disabled: !selections.length,
        onSelect: () => submit(indices.map(getScore), "a ranking"),
      },
    ],
  };
}

export function createForm(completionCount, submit, onChange) {
  if (completionCount === 1) return createPointwiseForm(submit);
  if (completionCount === 2) return createPairwiseForm(submit);
  return createRankingForm(completionCount, submit, onChange);
}
