"""A calculator tool, and generated data that teaches a model to use it on word problems.

    python examples/calculator.py data/calculator

The demonstrations show only the call format: each question states its operator. Choosing the operator of a
word problem is left to GRPO.
"""

import ast
import json
import operator
import random
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "Jo"]
ITEMS = ["apples", "books", "bricks", "coins", "eggs", "nails", "pens", "seeds", "stamps", "tickets"]
DEMONSTRATION_TEMPLATES = [
    "What is {expression}?",
    "Compute {expression}.",
    "{name} is counting {items}. How much is {expression}?",
    "{name} has a shop that sells {items}, and needs {expression} of them. How many {items} is that?",
    "There are {expression} {items} in the warehouse. How many {items} are there?",
]
PROBLEM_TEMPLATES = {
    "+": [
        "{name} has {left} {items} and buys {right} more. How many {items} does {name} have now?",
        "One shop sold {left} {items} and another sold {right}. How many did they sell together?",
        "After losing {left} {items}, {name} still has {right}. How many were there at first?",
    ],
    "-": [
        "{name} had {left} {items} and gave away {right}. How many are left?",
        "A warehouse holds {left} {items}, and {right} of them are damaged. How many are not damaged?",
        "{name} needs {left} {items} and already has {right}. How many more does {name} need?",
    ],
    "*": [
        "A crate holds {left} {items}. How many {items} are in {right} crates?",
        "A factory makes {left} {items} a day. How many does it make in {right} days?",
        "Each of {left} customers orders {right} {items}. How many {items} are ordered?",
    ],
    "/": [
        "{left} {items} are shared equally among {right} people. How many does each person get?",
        "{name} packs {left} {items} into boxes of {right}. How many boxes does {name} fill?",
        "A shop has {left} {items} and sells {right} a day. How many days will they last?",
    ],
}


def calculate(expression: str) -> str:
    """Evaluate an arithmetic expression.

    Args:
        expression: Numbers joined by +, -, * or /.
    """
    value = evaluate_node(ast.parse(expression.strip(), mode="eval").body)
    return str(value if value.denominator == 1 else round(float(value), 6))


def evaluate_node(node: ast.expr) -> Fraction:
    """The model writes the expression, so it is interpreted and never passed to `eval`."""
    match node:
        case ast.Constant(value=int() | float() as value):
            return Fraction(str(value))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate_node(operand)
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in OPERATORS:
            return OPERATORS[type(operation)](evaluate_node(left), evaluate_node(right))
    raise ValueError("only numbers, parentheses and + - * / are supported")


def sample_fields(rng: random.Random, symbol: str) -> dict[str, Any]:
    """Differences are positive, and quotients are integers."""
    left, right = rng.randint(1000, 9999), rng.randint(100, 999)
    if symbol in "*/":
        left, right = rng.randint(100, 999), rng.randint(12, 99)
    if symbol == "/":
        left *= right
    fields = {"name": rng.choice(NAMES), "items": rng.choice(ITEMS), "left": left, "right": right}
    return fields | {"expression": f"{left} {symbol} {right}"}


def make_demonstration(rng: random.Random, tool_schema: dict[str, Any]) -> dict[str, Any]:
    fields = sample_fields(rng, rng.choice(list(PROBLEM_TEMPLATES)))
    call = {"name": "calculate", "arguments": {"expression": fields["expression"]}}
    result = calculate(fields["expression"])
    messages = [
        {"role": "user", "content": rng.choice(DEMONSTRATION_TEMPLATES).format(**fields)},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": "calculate", "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]
    return {"messages": messages, "tools": [tool_schema]}


def make_problem(rng: random.Random) -> dict[str, Any]:
    symbol = rng.choice(list(PROBLEM_TEMPLATES))
    fields = sample_fields(rng, symbol)
    question = rng.choice(PROBLEM_TEMPLATES[symbol]).format(**fields)
    return {"prompt": [{"role": "user", "content": question}], "answer": calculate(fields["expression"])}


def write_data(directory: Path, seed: int = 0) -> None:
    from transformers.utils import get_json_schema

    rng, tool_schema = random.Random(seed), get_json_schema(calculate)
    rows_by_name = {
        "demonstrations": [make_demonstration(rng, tool_schema) for _ in range(160)],
        "train": [make_problem(rng) for _ in range(2000)],
        "test": [make_problem(rng) for _ in range(100)],
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, rows in rows_by_name.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
