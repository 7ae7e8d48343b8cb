"""Shields processes from the signals that stop a job.

Slurm and systemd signal every process of a job. Only the driver may react: its last checkpoint needs the others.
"""

import os
import signal
from multiprocessing import resource_tracker

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def block_stop_signals() -> None:
    """Block them in this thread and all that it starts. Ray and vLLM replace handlers, but leave the mask alone."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def keep_mask_for_children() -> None:
    """Start `multiprocessing`'s helper now, since its first start unblocks SIGTERM in the calling thread."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def outlive_stop_signals() -> None:
    """Ignore them in a process that runs a user's code, but not in the processes that this code starts."""
    before = {number: signal.signal(number, _do_nothing) for number in STOP_SIGNALS}
    masks: list[set[int]] = []

    def after_fork(in_child: bool) -> None:
        for number, handler in before.items():
            if in_child and signal.getsignal(number) is _do_nothing:
                signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop())

    os.register_at_fork(  # held back meanwhile, or a signal to a new child would be lost
        before=lambda: masks.append(set(signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS))),
        after_in_parent=lambda: after_fork(False),
        after_in_child=lambda: after_fork(True),
    )


def _do_nothing(*_: object) -> None:
    """A signal handler. Unlike SIG_IGN or a mask, it is not inherited by the programs that the process runs."""
