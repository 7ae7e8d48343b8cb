"""Write the table of supported models in docs/reference/models.md, from the matrix that the tests run.

python -m scripts.generate_models_table
"""

import re
from pathlib import Path

from testkit.supported_models import SUPPORTED

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "models.md"
START, END = "<!-- scripts/generate_models_table.py writes this table. -->", "<!-- End of the table. -->"


def table() -> str:
    rows = [("family", "`model_type`", "transformers engine"), ("---",) * 3]
    for kind, support in SUPPORTED.items():
        decoding = "batched" if support.batches else "one prompt at a time"
        rows.append((support.family, f"`{kind}`", decoding))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def render() -> str:
    before, _, after = re.split(f"{re.escape(START)}|{re.escape(END)}", PAGE.read_text("utf-8"))
    return f"{before}{START}\n\n{table()}\n\n{END}{after}"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
