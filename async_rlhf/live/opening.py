"""Opens a live run's journal, and ties the text in its logged samples to it."""

import contextlib
from pathlib import Path
from typing import Any

from async_rlhf.checkpoints.manifest import Checkpoint
from async_rlhf.config import Config
from async_rlhf.live.feedback import Feedback
from async_rlhf.options.live import JOURNAL
from async_rlhf.tasks import in_thread
from async_rlhf.tracking import Recorder
from async_rlhf.tracking.erasure import Eraser


async def open_feedback(
    stack: contextlib.AsyncExitStack, config: Config, tokenizer: Any, recorder: Recorder, resumed: Checkpoint | None
) -> Feedback:
    output, feedback = await in_thread(Path(config.ckpt.output_dir).absolute), Feedback(tokenizer)
    eraser = Eraser(output, feedback.missing)
    # Both run under the recorder's lock, so a reply that goes during its step is either not written, or erased after.
    recorder.redact = eraser.redact
    feedback.erase_copies = lambda: recorder.between_writes(eraser.erase)
    position = resumed.state.data.get("live", {}).get("place", 0) if resumed else 0
    await feedback.open(stack, output / JOURNAL, config.live, position)
    return feedback
