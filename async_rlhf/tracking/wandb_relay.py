"""A script that hands the JSON lines on its input to W&B: first the run's settings, then one line per step.

wandb wraps the console, sets environment variables, installs exit hooks and uploads the command line, which may
hold the key. In this process none of that reaches the host. The key comes through the input and stays in memory.
"""

import json
import os
import select
import sys
import threading
import time

FINISH_TIMEOUT = 60


def relay(key: str | None, run: dict) -> None:
    import wandb

    # This process's command line, code and system metrics say nothing about the training run.
    settings = wandb.Settings(
        api_key=key, console="off", silent=True, save_code=False, x_disable_meta=True, x_disable_stats=True
    )
    with wandb.init(**run, resume="allow", settings=settings) as board:
        board.define_metric("train/global_step")
        board.define_metric("*", step_metric="train/global_step")
        for line in sys.stdin.buffer:
            board.log(json.loads(line))


def end_after_driver() -> None:
    """Bound the time by which this process can outlive a driver that was killed."""
    poll = select.poll()
    poll.register(sys.stdin.fileno(), select.POLLHUP)
    poll.poll()
    time.sleep(FINISH_TIMEOUT)
    os._exit(1)


def main() -> int:
    start = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=end_after_driver, daemon=True).start()
    try:
        relay(start["key"], start["run"])
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        print(cause.replace(start["key"], "***") if start["key"] else cause, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
