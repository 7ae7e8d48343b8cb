"""Write the counting recipe's pictures: coloured dots on white. No held-out picture is among the training pictures."""

import base64
import io
import itertools
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parents[1] / "async_rlhf" / "recipes" / "data"
SIZES = {"counting-test.jsonl": 96, "counting-train.jsonl": 160}
COLOURS = {"red": (220, 30, 30), "blue": (30, 60, 220), "green": (20, 160, 60)}
CELL, CELLS, RADIUS = 32, 4, 11  # in pixels, to a side, and in pixels
MOST = 4  # dots of the colour that is asked for, and of the others


def rows() -> dict[str, list[tuple[str, int, Image.Image]]]:
    """By file: each question, its answer and its picture."""
    rng = random.Random(0)

    def below(count: int) -> int:
        return int(rng.random() * count)  # only random() gives the same numbers in every version of Python

    def row(number: int) -> tuple[str, int, Image.Image]:
        answer, asked = 1 + number % MOST, below(len(COLOURS))
        colours = [asked] * answer + [(asked + 1 + below(2)) % len(COLOURS) for _ in range(1 + below(MOST))]
        cells = sorted(itertools.product(range(CELLS), repeat=2), key=lambda _: rng.random())
        pixels = np.zeros((CELL * CELLS,) * 2, np.uint8)
        y, x = np.indices(pixels.shape)
        for colour, cell in zip(colours, cells, strict=False):
            top, left = (CELL * index + CELL // 2 - 3 + below(7) for index in cell)
            pixels[(y - top) ** 2 + (x - left) ** 2 <= RADIUS**2] = 1 + colour
        picture = Image.fromarray(pixels)
        picture.putpalette([255, 255, 255, *itertools.chain(*COLOURS.values())])
        return f"<image>How many {list(COLOURS)[asked]} dots are there? Answer with a number.", answer, picture

    return {name: [row(number) for number in range(size)] for name, size in SIZES.items()}


def as_line(question: str, answer: int, picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "PNG", optimize=True)
    return json.dumps({"input": question, "label": answer, "images": base64.b64encode(file.getvalue()).decode()}) + "\n"


if __name__ == "__main__":
    for name, own in rows().items():
        (FOLDER / name).write_text("".join(as_line(*row) for row in own))
