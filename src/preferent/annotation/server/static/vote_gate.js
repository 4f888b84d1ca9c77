// Blocks a vote on a question that the annotator cannot have seen yet.

const MIN_VIEW_MS = 400;
const MAX_REPEAT_GAP_MS = 200;

export class VoteGate {
  isOpen = false;
  #openTime = Infinity;
  #timer;

  constructor(onOpen) {
    this.onOpen = onOpen;
  }

  // Call this when a question has become visible.
  restart() {
    this.#openAt(performance.now() + MIN_VIEW_MS);
  }

  // A burst of key presses keeps the gate closed until it ends.
  rejectKeyPress() {
    this.#openAt(Math.max(this.#openTime, performance.now() + MAX_REPEAT_GAP_MS));
  }

  #openAt(openTime) {
    clearTimeout(this.#timer);
    this.isOpen = false;
    this.#openTime = openTime;
    this.#timer = setTimeout(() => {
      this.isOpen = true;
      this.onOpen();
    }, openTime - performance.now());
  }
}
