import asyncio
import contextlib
import textwrap

import psutil

from async_rlhf.config import Config
from async_rlhf.environments.rewards import open_graders
from async_rlhf.types import Failure, Sample


def configure(**sections):
    return Config(actor={"model_name_or_path": "unused"}, **sections)


def write(path, code):
    path.write_text(textwrap.dedent(code))
    return str(path)


def samples(*responses, **fields):
    return [Sample("q:", response, **fields) for response in responses]


def rewards(outcomes):
    return [None if isinstance(outcome, Failure) else outcome.reward for outcome in outcomes]


@contextlib.asynccontextmanager
async def grader(function=None, **options):
    async with open_graders(configure(reward=options), function) as (only,):
        yield only


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
