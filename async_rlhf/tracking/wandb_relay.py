"""The child process that hands a run's metrics to W&B.

wandb wraps the console, sets environment variables, installs exit hooks and uploads the command line, which may
hold the key. In this process none of that reaches the application. The key comes through the pipe and stays in memory.
"""

from contextlib import suppress
from typing import Any

from async_rlhf.processes.child import HungUp, ParentPipe


def main(pipe: ParentPipe, key: str | None, run: dict[str, Any]) -> None:
    """Log each message until the driver hangs up. Then answer None, or at any time the cause of a failure."""
    try:
        import wandb

        # This process's command line, code and system metrics say nothing about the training run.
        settings = wandb.Settings(
            api_key=key, console="off", silent=True, save_code=False, x_disable_meta=True, x_disable_stats=True
        )
        with wandb.init(**run, resume="allow", settings=settings) as board, suppress(HungUp):
            board.define_metric("train/global_step")
            board.define_metric("*", step_metric="train/global_step")
            while True:
                board.log(pipe.receive())
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        pipe.send((cause.replace(key, "***") if key else cause)[:2000])
    else:
        pipe.send(None)
