"""Write the data of the shop recipes: calls for SFT, and customers' questions for RL.

Half of the demonstrations call the right tool, and half make a number up. So SFT teaches how to call a tool, and leaves
it to RL to find that only calling one pays. The held-out questions share neither an item nor a wording with the rest.
"""

import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from async_rlhf.recipes.shop_agent import look_up

FOLDER = Path(__file__).parents[1] / "async_rlhf" / "recipes" / "data"
ITEMS = """kettles lamps chairs towels hammers candles pillows buckets ladders mirrors plates brushes clocks blankets
    spoons baskets gloves batteries pencils bottles carpets knives ropes tables boots cups fans nails tents bowls
    helmets umbrellas forks curtains drills jars""".split()  # noqa: SIM905
HELD_OUT_ITEMS, HELD_OUT_WORDINGS = 6, 4  # the last ones
WORDINGS = {
    "price": (
        "How much are the {}?",
        "What do {} cost?",
        "Are your {} expensive?",
        "What do you charge for {}?",
        "How much money do I need for {}?",
        "Tell me what I would pay for {}.",
        "How many dollars are the {}?",
        "I hope that the {} are cheap.",
        "How much do the {} cost here?",
        "What will I have to pay for the {}?",
        "Can I afford your {}?",
        "What are {} selling for?",
    ),
    "stock": (
        "How many {} are left?",
        "Do you have any {}?",
        "Are the {} sold out?",
        "How many {} do you have?",
        "Are {} available today?",
        "Tell me how many {} remain.",
        "Count the {} for me.",
        "I hope that you have enough {}.",
        "Are there any {} left?",
        "Have you run out of {}?",
        "How many {} can you supply?",
        "Do you still have some {}?",
    ),
    "aisle": (
        "Where are the {}?",
        "Where can I find {}?",
        "Which way to the {}?",
        "I cannot find the {}.",
        "Which shelf has the {}?",
        "Tell me where you keep {}.",
        "In what part of the shop are {}?",
        "Point me to the {}.",
        "Where should I look for {}?",
        "How do I get to the {}?",
        "Which row are the {} in?",
        "Help me locate your {}.",
    ),
    "weight": (
        "How heavy are the {}?",
        "What do {} weigh?",
        "Are your {} light?",
        "How many kilos are the {}?",
        "Can I lift the {}?",
        "Tell me the mass of the {}.",
        "What do the scales show for {}?",
        "I hope that the {} are not heavy.",
        "How much do the {} weigh?",
        "Are the {} too heavy to carry?",
        "How many grams are your {}?",
        "How light are the {}?",
    ),
}
TOOLS = [{"function": {"name": name, "parameters": {"properties": {"item": {}}}}} for name in WORDINGS]


def demonstration(wording: str, tool: str, item: str) -> dict[str, Any]:
    number = look_up(item)[tool]
    messages = [
        {"role": "user", "content": wording.format(item)},
        {"role": "assistant", "tool_calls": [{"function": {"name": tool, "arguments": {"item": item}}}]},
        {"role": "tool", "content": str(number)},
        {"role": "assistant", "content": f"It is {number}."},
    ]
    return {"messages": messages, "tools": TOOLS}


def guess(wording: str, item: str, number: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": wording.format(item)}, {"role": "assistant", "content": f"It is {number}."}]
    return {"messages": messages, "tools": TOOLS}


def questions(wordings: slice, items: list[str]) -> list[dict[str, Any]]:
    return [
        {"input": wording.format(item), "label": look_up(item)[tool]}
        for tool, each in WORDINGS.items()
        for wording, item in itertools.product(each[wordings], items)
    ]


def render() -> dict[str, str]:
    """Each file's text, by name."""
    rng = random.Random(0)

    def lines(rows: Iterable[dict[str, Any]], count: int) -> str:
        return "".join(json.dumps(row) + "\n" for row in sorted(rows, key=lambda _: rng.random())[:count])

    items, held_out = ITEMS[:-HELD_OUT_ITEMS], ITEMS[-HELD_OUT_ITEMS:]
    asked = 3 * [(wording, tool) for tool, each in WORDINGS.items() for wording in each[:-HELD_OUT_WORDINGS]]
    calls = [demonstration(wording, tool, rng.choice(items)) for wording, tool in asked]
    guesses = [guess(wording, rng.choice(items), rng.randrange(10, 100)) for wording, _ in asked]
    return {
        "shop-calls.jsonl": lines(calls + guesses, 192),
        "shop-train.jsonl": lines(questions(slice(-HELD_OUT_WORDINGS), items), 320),
        "shop-test.jsonl": lines(questions(slice(-HELD_OUT_WORDINGS, None), held_out), 96),
    }


if __name__ == "__main__":
    for name, text in render().items():
        (FOLDER / name).write_text(text)
