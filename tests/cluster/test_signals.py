"""vLLM spawns its processes through `multiprocessing`, which must not undo the mask of the embedded Ray."""

import subprocess
import sys

WORKER = """
import multiprocessing, signal
from async_rlhf.processes.signals import block_stop_signals, keep_mask_for_children

block_stop_signals()
keep_mask_for_children()
child = multiprocessing.get_context("spawn").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
child.start()
child.join()
signal.raise_signal(signal.SIGTERM)
print(child.exitcode)
"""


def test_a_worker_and_the_process_that_it_spawns_outlive_sigterm():
    assert subprocess.check_output([sys.executable, "-c", WORKER]) == b"0\n"
