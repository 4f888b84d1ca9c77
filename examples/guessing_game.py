"""An environment with state: find a secret number in four guesses, from the hints "higher" and "lower".

    python examples/guessing_game.py data/guessing_game

The demonstrations show only the call format: their guesses are random, and ignore the hints.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

MAX_NUMBER, MAX_GUESSES = 12, 4
PROMPT = f"Find my secret number from 1 to {MAX_NUMBER}. You have {MAX_GUESSES} guesses."


class GuessingGame:
    def reset(self, seed: int, **_: Any) -> None:
        self.secret = random.Random(seed).randint(1, MAX_NUMBER)
        self.candidates = range(1, MAX_NUMBER + 1)
        self.guess_count = self.consistent_guess_count = 0
        self.is_won = False

    def guess(self, number: int) -> str:
        """Guess the secret number.

        Args:
            number: The guess.
        """
        if self.is_won or self.guess_count == MAX_GUESSES:
            raise RuntimeError("the game is over")
        self.guess_count += 1
        self.consistent_guess_count += number in self.candidates
        if number < self.secret:
            self.candidates = range(max(self.candidates.start, number + 1), self.candidates.stop)
            return "higher"
        if number > self.secret:
            self.candidates = range(self.candidates.start, min(self.candidates.stop, number))
            return "lower"
        self.is_won = True
        return "correct"

    def get_reward(self) -> float:
        return float(self.is_won)


def penalize_wasted_guesses(environments: list[GuessingGame]) -> list[float]:
    """A denser reward than the win. A guess is wasted if the hints exclude it, or a lost game omits it."""
    return [
        (game.consistent_guess_count - (game.guess_count if game.is_won else MAX_GUESSES)) / MAX_GUESSES
        for game in environments
    ]


def make_demonstration(rng: random.Random, tool_schema: dict[str, Any]) -> dict[str, Any]:
    game = GuessingGame()
    game.reset(seed=rng.getrandbits(64))
    messages: list[dict[str, Any]] = [{"role": "user", "content": PROMPT}]
    while not game.is_won and game.guess_count < MAX_GUESSES:
        number = rng.randint(1, MAX_NUMBER)
        call = {"type": "function", "function": {"name": "guess", "arguments": {"number": number}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "guess", "content": game.guess(number)})
    messages.append({"role": "assistant", "content": "I found it." if game.is_won else "I lost."})
    return {"messages": messages, "tools": [tool_schema]}


def write_data(directory: Path, seed: int = 0) -> None:
    from transformers.utils import get_json_schema

    rng, tool_schema = random.Random(seed), get_json_schema(GuessingGame().guess)
    games = [{"prompt": PROMPT, "seed": game_seed} for game_seed in rng.sample(range(10**9), 2100)]
    rows_by_name = {
        "demonstrations": [make_demonstration(rng, tool_schema) for _ in range(64)],
        "train": games[100:],
        "test": games[:100],
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, rows in rows_by_name.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
