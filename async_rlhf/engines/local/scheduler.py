"""Continuous batching: which rows run in the next step, and which jobs have ended."""

from collections import deque
from collections.abc import Collection

from transformers import PreTrainedTokenizerBase

from async_rlhf.engines.engine import Completion
from async_rlhf.engines.local.cache import Footprint
from async_rlhf.engines.local.jobs import Job
from async_rlhf.engines.local.runners import Group, Runner
from async_rlhf.engines.local.token_sampling import sample
from async_rlhf.engines.partial_completion import CompletionFactory, PartialCompletion
from async_rlhf.errors import DataError


class Scheduler:
    """Admits rows in order of arrival. A row that has to leave the batch keeps its tokens and waits again.

    Live rows go first, and push others out, as long as they take no more than half of the rows and of the cache.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: PreTrainedTokenizerBase,
        maker: CompletionFactory,
        *,
        max_rows: int,
        max_prefill: int,
    ) -> None:
        self.jobs: dict[Job, list[PartialCompletion]] = {}
        self._runner = runner
        self._tokenizer = tokenizer
        self._maker = maker
        self._max_rows = max_rows
        self._max_prefill = max_prefill  # tokens per step; a longer prompt is admitted alone
        self._waiting: deque[Group] = deque()

    def add(self, job: Job) -> None:
        """Raises DataError for a prompt that the model cannot continue."""
        rows = self.jobs[job] = self._maker.rows(job.request)
        rows = [row for row in rows if not row.finish_reason]
        self._waiting += (rows[i : i + self._max_rows] for i in range(0, len(rows), self._max_rows))

    def step(self, version: int, cache_bytes: int) -> None:
        """Sample one token for every row that has a place in the batch."""
        cache_tokens = cache_bytes // max(self._runner.bytes_per_token, 1)
        self._make_room(cache_tokens)
        logits = self._runner.step(self._admit(cache_tokens), cache_tokens)
        rows = self._runner.rows
        for row, token, log_prob in zip(rows, *sample(logits, rows), strict=True):
            row.append(token, log_prob, version, self._tokenizer)
        if finished := {row for row in rows if row.finish_reason}:
            self._runner.drop(finished)

    def collect(self) -> dict[Job, list[Completion]]:
        """Remove the jobs that are finished or cancelled. A cancelled one has no completions."""
        ended: dict[Job, list[Completion]] = {job: [] for job in self.jobs if job.cancelled}
        self.remove(ended)
        for job in [job for job, rows in self.jobs.items() if all(row.finish_reason for row in rows)]:
            ended[job] = [row.completion(self._tokenizer) for row in self.jobs[job]]
            del self.jobs[job]
        return ended

    def oversized(self, cache_bytes: int) -> dict[Job, DataError]:
        """Remove the live jobs that would not fit the cache even alone. Running one could end the process."""
        most = cache_bytes // max(self._runner.bytes_per_token, 1)
        refused = {
            job: DataError(
                f"The prompt and its reply have {len(rows[0].tokens):,} tokens, and the engine has memory for "
                f"{most:,}. Shorten the prompt, or lower max_new_tokens."
            )
            for job, rows in self.jobs.items()
            if job.request.live and len(rows[0].tokens) > most
        }
        self.remove(refused)
        return refused

    def remove(self, jobs: Collection[Job]) -> dict[Job, list[PartialCompletion]]:
        removed = {job: self.jobs.pop(job) for job in jobs}
        if unwanted := {row for rows in removed.values() for row in rows}:
            self._runner.drop(unwanted)
            self._waiting = deque(group for group in self._waiting if group[0] not in unwanted)
        return removed

    def put_back(self, jobs: dict[Job, list[PartialCompletion]]) -> None:
        """Undo `remove`."""
        self.jobs |= jobs
        rows = [row for rows in jobs.values() for row in rows if not row.finish_reason]
        self._waiting += ([row] for row in sorted(rows, key=lambda row: row.arrival))

    def suspend(self) -> None:
        """Free the cache. The next steps rebuild it from the tokens, with the weights as they then are."""
        self._send_back(list(self._runner.rows))

    def _make_room(self, cache_tokens: int) -> None:
        """When the rows have outgrown the cache, the latest arrivals wait again. One row always runs."""
        if Footprint(self._runner.rows).tokens <= cache_tokens:
            return
        kept, leaving = Footprint(), []
        rows = sorted(self._runner.rows, key=lambda row: row.arrival)
        for row in [row for row in rows if not self._goes_first(row, kept, cache_tokens)]:
            if kept.rows and not kept.places(row, self._max_rows, cache_tokens):
                leaving.append(row)
            else:
                kept.add([row])
        self._send_back(leaving)

    def _goes_first(self, row: PartialCompletion, live: Footprint, cache_tokens: int) -> bool:
        """If so, the row is added to `live`."""
        if first := row.live and live.places(row, self._max_rows // 2, cache_tokens // 2) > 0:
            live.add([row])
        return first

    def _send_back(self, rows: list[PartialCompletion]) -> None:
        self._runner.drop(set(rows))
        self._waiting.extendleft([row] for row in sorted(rows, key=lambda row: row.arrival, reverse=True))

    def _admit(self, cache_tokens: int) -> list[Group]:
        if not self._waiting:
            return []
        admitted = self._admit_live(cache_tokens)
        batch = Footprint([*self._runner.rows, *(row for [row] in admitted)])
        prefill = sum(len(row.tokens) for [row] in admitted)
        while self._waiting:
            group = self._waiting[0]
            prefill += len(group[0].tokens)
            free = max(batch.places(group[0], self._max_rows, cache_tokens), not batch.rows)
            # A group waits until all of it fits, so that its prompt is computed once, unless it never would.
            if (batch.rows and len(group) > free) or (admitted and prefill > self._max_prefill):
                break
            self._waiting.popleft()
            if rest := group[free:]:
                self._waiting.appendleft(rest)
            admitted.append(group[:free])
            batch.add(admitted[-1])
        return admitted

    def _admit_live(self, cache_tokens: int) -> list[Group]:
        if not (candidates := [group for group in self._waiting if group[0].live]):
            return []
        live = Footprint(row for row in self._runner.rows if row.live)
        admitted: list[Group] = []
        prefill = 0
        for group in candidates:
            if admitted and prefill + len(group[0].tokens) > self._max_prefill:
                break
            if self._goes_first(group[0], live, cache_tokens):
                self._waiting.remove(group)
                admitted.append(group)
                prefill += len(group[0].tokens)
        others = sorted((row for row in self._runner.rows if not row.live), key=lambda row: row.arrival)
        while admitted and others and live.places(others[0], self._max_rows, cache_tokens):
            live.add([others.pop(0)])
        if admitted and others:
            self._send_back(others)
        return admitted
