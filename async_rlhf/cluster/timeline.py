"""Where one run's time on each device group went."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from async_rlhf.stopwatch import Stopwatch
from async_rlhf.types import Span

MOST_SPANS = 200_000  # a paused run may generate for days, and spans are written only with a step
SHORTEST_WAIT = 0.002  # a free semaphore still costs a few passes of the loop


class Timeline:
    """Collects a run's spans for the trace, and the busy and waiting times for its metrics."""

    def __init__(self) -> None:
        self.step = 0  # for work that belongs to no step of its own
        self.spans: deque[Span] = deque(maxlen=MOST_SPANS)
        self.busy: defaultdict[str, Stopwatch] = defaultdict(Stopwatch)  # by group
        self.phases: defaultdict[str, Stopwatch] = defaultdict(Stopwatch)
        self._waits: defaultdict[str, Stopwatch] = defaultdict(Stopwatch)
        self._taken = time.monotonic()

    @contextlib.contextmanager
    def waiting(self, group: str, role: str, step: int) -> Iterator[None]:
        start = time.time()
        with self._waits[group]:
            yield
        if (end := time.time()) - start > SHORTEST_WAIT:
            self.spans.append(Span(f"wait:{role}", group, start, end, step, kind="wait"))

    def take_spans(self) -> list[Span]:
        return [self.spans.popleft() for _ in range(len(self.spans))]

    def take_metrics(self) -> dict[str, float]:
        """The timings since the last call."""
        metrics = {f"timing/{phase}": watch.take() for phase, watch in self.phases.items()}
        busy = {group: watch.take() for group, watch in self.busy.items()}
        now = time.monotonic()
        for group, seconds in busy.items():
            metrics[f"busy/{group}"] = seconds / (now - self._taken)
            metrics[f"wait/{group}"] = self._waits[group].take()
        self._taken = now
        return metrics
