"""Runs commands, in this process or as programs of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from async_rlhf import cli

LORA = {"ds.lora.rank": 2, "ds.lora.alpha": 64, "ds.lora.target_modules": "q_proj,down_proj", "actor.adam.lr": 1e-2}

ROOT = Path(__file__).parents[2]


def launch(*command, **environment):
    """In a session of its own, as from a terminal, and without the token of the tests' Ray unless it is given."""
    base = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    base["RAY_worker_niceness"] = "0"  # as in conftest.py
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, *command], env=base | environment, start_new_session=True, cwd=ROOT, **pipes
    )


def read_until(process, text):
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, f"it ended without saying {text!r}:\n{seen}"
        seen += line
    return seen


def command(*words):
    return cli.main([str(word) for word in words])


def records(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
