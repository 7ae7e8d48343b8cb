"""`async-rlhf serve-rm`: serve a reward model over HTTP, from this process and on one device."""

import asyncio
import functools
import ipaddress
import os
import re
import signal
import socket
import sys
from collections.abc import Sequence

import anyio
from starlette.types import ASGIApp

from async_rlhf.cli.commands import COMMANDS
from async_rlhf.cli.parser import Parser
from async_rlhf.config import Config
from async_rlhf.config.command_line import read_arguments
from async_rlhf.errors import OptionsError
from async_rlhf.options.base import Support
from async_rlhf.options.tree import OPTIONS
from async_rlhf.serving.rewards.app import KEY_VARIABLE, TextScorer, reward_app
from async_rlhf.serving.server import EmbeddedServer, address_of, listen
from async_rlhf.tracking.terminal import Messages

GRACE = 60  # seconds that open requests get after a signal

_MODEL = "reward.model_name_or_path"


def main(argv: Sequence[str]) -> int:
    arguments, flags = _parser().parse_known_args(argv)
    if not (0 <= arguments.port < 2**16 and arguments.batch_size > 0):
        raise OptionsError("--port must be between 0 and 65535, and --batch_size at least 1.")
    with Messages(sys.stdout, sys.stderr):
        config = _config(flags)
        with listen(arguments.host, arguments.port, "--host or --port") as listener:
            key = _key(listener.getsockname()[0])
            app = reward_app(_load(config), arguments.batch_size, truncate=config.data.truncate, key=key)
            asyncio.run(_serve(app, listener))
    return 0


def _parser() -> Parser:
    parser = Parser("serve-rm")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=5000)
    parser.add_argument("--batch_size", type=int, default=256)
    return parser


def _config(flags: Sequence[str]) -> Config:
    values = read_arguments(flags)
    for name in values.keys() - {option.name for option in COMMANDS["serve-rm"].options}:
        if OPTIONS[name].has_effect:
            raise OptionsError(f"--{name} is not an option of serve-rm. `async-rlhf serve-rm --help all` lists those.")
        if OPTIONS[name].support is Support.WITHOUT_EFFECT:
            print(f"--{name} has no effect. {OPTIONS[name].doc}", file=sys.stderr)
    if not values.get(_MODEL):
        raise OptionsError(f"There is no model to serve. Give --{_MODEL}.")
    return Config(**values, **{"actor.model_name_or_path": values[_MODEL]})  # its tokenizer reads the queries


def _key(address: str) -> str | None:
    """Read the key from the environment. A server that listens on `address` needs one unless that is loopback."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key or ipaddress.ip_address(address).is_loopback):
        raise OptionsError(
            f"Other machines can reach {address}, so the server needs a key. Set {KEY_VARIABLE} here and for the "
            f"trainer, and give that --reward.remote_url 'http://:${{{KEY_VARIABLE}}}@HOST:PORT/get_reward'."
        )
    if not re.fullmatch(r"[A-Za-z0-9._~+=-]*", key):
        raise OptionsError(f"{KEY_VARIABLE} may hold only letters, digits and ._~+=-, since it stands in URLs.")
    return key or None


def _load(config: Config) -> TextScorer:
    import torch

    from async_rlhf.models.cuda import require_gpu
    from async_rlhf.models.device import Device
    from async_rlhf.models.roles.reward import RewardModel

    if config.cluster.device == "cuda":
        require_gpu()
    model = RewardModel(config, Device.detect(config, config.cluster.device != "cpu" and torch.cuda.is_available()))
    return TextScorer(
        functools.partial(model.score_texts, max_len=config.data.max_len),
        functools.partial(model.tokenizer.encode, add_special_tokens=False, verbose=False),
        min(config.data.max_len, model.max_tokens),
    )


async def _serve(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until the first SIGTERM or Ctrl-C, and then answer the requests that are in flight."""
    server = EmbeddedServer(app, grace=GRACE)
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve([listener]))
            print(f"Serving {address_of(listener)}/get_reward", flush=True)
            await anext(signals)
            server.should_exit = True
