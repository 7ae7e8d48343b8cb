"""Continuous batching: which rows run in the next step, and which jobs have ended."""

import math
import time
from collections import deque
from collections.abc import Collection, Iterable
from itertools import islice

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from async_rlhf.engines.engine import Completion
from async_rlhf.engines.factors import not_finite
from async_rlhf.engines.guide import Guide
from async_rlhf.engines.local.cache import Footprint, room
from async_rlhf.engines.local.experts import StepRows
from async_rlhf.engines.local.intake import Intake
from async_rlhf.engines.local.jobs import Job
from async_rlhf.engines.local.kept import Episodes, KeptTurns
from async_rlhf.engines.local.pixels import IMAGES_AHEAD, PixelSupply
from async_rlhf.engines.local.runners import Prefixes, PromptRows, Runner
from async_rlhf.engines.local.token_sampling import sample
from async_rlhf.engines.partial_completion import CompletionFactory, PartialCompletion
from async_rlhf.errors import DataError
from async_rlhf.models.compute.allowed import AllowedBits
from async_rlhf.models.device import download
from async_rlhf.text.allowed import pack_allowed
from async_rlhf.types import Image


class Scheduler:
    """Decides which rows are in the batch at each step, and advances them.

    It admits rows in order of arrival. A row that has to leave the batch keeps its tokens and waits again. Interactive
    rows come by way of the `Intake`. They go first, and push others out, as long as they take no more than half of the
    rows and of the cache. A row whose images are not prepared yet waits, and the batch goes on. The finished turns of
    episodes are kept in what the rows leave of the cache.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: PreTrainedTokenizerBase,
        maker: CompletionFactory,
        pixels: PixelSupply,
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
        self._waiting: deque[PromptRows] = deque()
        self._pixels = pixels
        self._intake = Intake(runner, pixels, max_rows=max_rows, max_prefill=max_prefill)
        self._kept = KeptTurns()
        self._broken: dict[PartialCompletion, Exception] = {}  # until `failed` removes them
        self._stuck: dict[PartialCompletion, Exception] = {}  # likewise: their grammars cannot go on

    @property
    def kept_bytes(self) -> int:
        return self._kept.tokens * self._runner.bytes_per_token

    def add(self, job: Job) -> None:
        """Raises DataError for a prompt that the model cannot continue."""
        rows = self._maker.rows(job.request, job.start)
        for row in rows:
            row.adapter = job.adapter
        rows = self._past_intake(self._enter(job, rows))
        if group := self._same_prompt(rows):
            group += rows
            return
        self._waiting += (rows[i : i + self._max_rows] for i in range(0, len(rows), self._max_rows))

    def step(self, version: int, cache_bytes: int) -> None:
        """Sample one token for every row in the batch, and compute a slice of a caller's prompt."""
        cache_tokens = cache_bytes // max(self._runner.bytes_per_token, 1)
        self._make_room(cache_tokens)
        self._waiting += self._intake.release(cache_tokens)
        self._pixels.order([*self._intake.images(), *self._next_images()])
        admitted = self._admit(cache_tokens)
        self._evict_for(admitted, cache_tokens)
        if runs := bool(admitted or self._runner.rows):
            start = time.monotonic()
            self._decode(admitted, version, cache_tokens)
            self._intake.started(admitted, time.monotonic() - start)
        if not (self._intake.advance(cache_tokens) or runs):
            self._pixels.wait()

    def _decode(self, admitted: list[PromptRows], version: int, cache_tokens: int) -> None:
        for group in admitted:
            if self._pixels.ready(images := self._unseen(group)):  # or else it has just lost its kept turn
                self._pixels.encode(images)
        # The runner takes what its rows need, and spare slots only from what no turn will be kept in.
        for_turns = self._kept.tokens + sum(room(row) for rows in self.jobs.values() for row in rows if row.is_turn)
        step_rows = StepRows(self._runner.rows, admitted, prefixes := self._prefixes(admitted))
        logits = self._runner.step(admitted, cache_tokens - for_turns, prefixes)
        del prefixes  # or a turn that is evicted below would keep its memory
        rows = self._runner.rows
        allowed = self._allowed(rows)  # a GPU is still at work meanwhile
        if self._find_broken(logits, rows):
            return
        if allowed:
            AllowedBits.of(allowed, logits.shape[1], logits.device).bar_(logits, -math.inf)
        experts = None if self._runner.experts is None else download(self._runner.experts)
        tokens, entries = sample(logits, rows, self._runner.look_ahead)
        if experts:
            step_rows.hand_out(experts())
        entries |= {"allowed": allowed} if allowed else {}
        entries["versions"] = [own.version if (own := row.request.adapter) else version for row in rows]
        for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            if row in self._stuck:
                continue
            if row.guide:
                row.guide.advance(token)
            given = {name: own[index] for name, own in entries.items() if own[index] is not None}
            row.append(token, given, self._tokenizer)
        if finished := [row for row in rows if row.finish_reason]:
            self._keep(finished, cache_tokens)
            self._runner.drop(set(finished))

    def _allowed(self, rows: list[PartialCompletion]) -> list[bytes | None] | None:
        """Each row's entry of the array "allowed", if any has a grammar."""
        if not (guides := {row: row.guide for row in rows if row.guide}):
            return None
        found = dict(zip(guides, Guide.allowed(list(guides.values())), strict=True))
        self._stuck |= {row: error for row, error in found.items() if isinstance(error, DataError)}
        return [pack_allowed(bits) if isinstance(bits := found.get(row), bytes) else None for row in rows]

    def _find_broken(self, logits: Tensor, rows: list[PartialCompletion]) -> bool:
        """Note the rows whose adapters have given logits that are not finite, and say whether there are any."""
        if any(row.adapter for row in rows):
            for row, finite in zip(rows, logits.amax(dim=1).isfinite().tolist(), strict=True):
                if row.request.adapter and not finite:
                    self._broken[row] = not_finite(row.request.adapter)
        return bool(self._broken)

    def collect(self) -> dict[Job, list[Completion]]:
        """Remove the jobs that are finished or cancelled. A cancelled one has no completions."""
        ended: dict[Job, list[Completion]] = {job: [] for job in self.jobs if job.cancelled}
        self.remove(ended)
        for job in [job for job, rows in self.jobs.items() if all(row.finish_reason for row in rows)]:
            ended[job] = [row.completion(self._tokenizer) for row in self.jobs[job]]
            self._leave(job)
        return ended

    def oversized(self, cache_bytes: int) -> dict[Job, DataError]:
        """Remove the interactive jobs that would not fit the cache even alone. Running one could end the process."""
        most = cache_bytes // max(self._runner.bytes_per_token, 1)
        refused = {
            job: DataError(
                f"The prompt and its reply have {len(rows[0].tokens):,} tokens, and the engine has memory for "
                f"{most:,}. Shorten the prompt, or lower max_new_tokens."
            )
            for job, rows in self.jobs.items()
            if job.request.interactive and len(rows[0].tokens) > most
        }
        self.remove(refused)
        return refused

    def failed(self) -> dict[Job, Exception]:
        """Remove the interactive jobs whose prompts could not be computed, and those that cannot go on."""
        if not (errors := self._intake.failed | self._broken | self._stuck):
            return {}
        self._stuck = {}
        failures = {job: errors[row] for job, rows in self.jobs.items() for row in rows if row in errors}
        self.remove(failures)
        if self._broken:
            self._broken = {}
            self.suspend()  # no mask would hide their NaN from the next rows in their slots
        return failures

    def remove(self, jobs: Collection[Job]) -> dict[Job, list[PartialCompletion]]:
        removed = {job: self._leave(job) for job in jobs}
        if unwanted := {row for rows in removed.values() for row in rows}:
            self._runner.drop(unwanted)
            self._waiting = deque(filter(None, ([r for r in group if r not in unwanted] for group in self._waiting)))
        return removed

    def put_back(self, jobs: dict[Job, list[PartialCompletion]]) -> None:
        """Undo `remove`."""
        rows = [row for job, rows in jobs.items() for row in self._enter(job, rows)]
        self._waiting += ([row] for row in self._past_intake(sorted(rows, key=lambda row: row.arrival)))

    def suspend(self) -> None:
        """Free the cache, kept turns included. The next steps rebuild it, with the weights as they then are."""
        self._kept.clear()
        self._send_back(list(self._runner.rows))
        self._waiting = deque(group for group in self._waiting if not self._intake.holds(group[0]))
        self._intake.suspend()

    def _same_prompt(self, rows: list[PartialCompletion]) -> PromptRows | None:
        """The waiting group that these rows can join. An agent or a policy asks for each of its replies as a job."""
        if not rows or ((row := rows[0]).request.interactive and not row.is_turn):
            return None
        for group in islice(reversed(self._waiting), self._max_rows):
            first = group[0]
            if first.tokens == row.tokens and not first.generated and _setting(first) == _setting(row):
                return group if len(group) + len(rows) <= self._max_rows and not row.generated else None
        return None

    def _past_intake(self, rows: list[PartialCompletion]) -> list[PartialCompletion]:
        """Offer the rows to the intake, and return those that it does not take."""
        return [row for row in rows if not self._intake.take(row)]

    def _unseen(self, group: PromptRows) -> list[Image]:
        """The images that the group needs prepared. The intake prepares those of interactive rows."""
        row = group[0]
        if row.request.interactive or not row.request.images:
            return []
        return self._pixels.missing(row.request.images, len(row.tokens) - self._new_tokens(group))

    def _next_images(self) -> Iterable[Image]:
        images: dict[Image, None] = {}
        for group in islice(self._waiting, self._max_rows):
            if len(images) >= IMAGES_AHEAD:
                break
            images |= dict.fromkeys(self._unseen(group))
        return images

    def _enter(self, job: Job, rows: list[PartialCompletion]) -> list[PartialCompletion]:
        """Register a job, and return those of its rows that have yet to finish."""
        self.jobs[job] = rows
        return [row for row in rows if not row.finish_reason]

    def _leave(self, job: Job) -> list[PartialCompletion]:
        self._intake.remove(self.jobs[job])
        return self.jobs.pop(job)

    def _keep(self, finished: list[PartialCompletion], cache_tokens: int) -> None:
        if turns := [(row, cache) for row in finished if row.is_turn and (cache := self._runner.cache_of(row))]:
            self._kept.add(turns, cache_tokens - self._runner.allocated, self._episodes(self._waiting))

    def _evict_for(self, admitted: list[PromptRows], cache_tokens: int) -> None:
        """Kept turns give way to rows. If admitted groups lose their prefixes by that, the last may wait again."""
        if not self._kept.tokens:
            return
        batch = Footprint([*self._runner.rows, *(row for group in admitted for row in group)])
        if self._kept.tokens > (left := cache_tokens - batch.tokens):
            self._kept.trim(left, self._episodes([*admitted, *self._waiting]))
            prefill = sum(map(self._new_tokens, admitted))
            while len(admitted) > 1 and prefill > self._max_prefill:
                prefill -= self._new_tokens(admitted[-1])
                self._waiting.appendleft(admitted.pop())

    def _episodes(self, groups: Iterable[PromptRows]) -> Episodes:
        return (row.request.episode for row, *_ in groups if row.is_turn)

    def _prefixes(self, groups: list[PromptRows]) -> Prefixes:
        matches = {row: self._kept.match(row) for row, *_ in groups if row.is_turn}
        kept = {row: cache.view(0, length) for row, (cache, length) in matches.items() if length}
        return kept | {row: cache for row, *_ in groups if (cache := self._intake.prefix(row))}

    def _new_tokens(self, group: PromptRows) -> int:
        """How many of the group's tokens are not kept, and must be computed."""
        row = group[0]
        kept = self._kept.match(row)[1] if row.is_turn else self._intake.computed(row)
        return len(row.tokens) - kept

    def _make_room(self, cache_tokens: int) -> None:
        """When the rows have outgrown the cache, the latest arrivals wait again. One row always runs."""
        running = self._runner.rows
        at_most = len(running) * max((row.limit for row in running), default=0)  # which is quicker to find
        if at_most <= cache_tokens or Footprint(running).tokens <= cache_tokens:
            return
        kept, leaving = Footprint(), []
        rows = sorted(running, key=lambda row: row.arrival)
        for row in [row for row in rows if not self._goes_first(row, kept, cache_tokens)]:
            if kept.rows and not kept.free_rows(row, self._max_rows, cache_tokens):
                leaving.append(row)
            else:
                kept.add([row])
        self._send_back(leaving)

    def _goes_first(self, row: PartialCompletion, interactive: Footprint, cache_tokens: int) -> bool:
        """Whether the row is interactive and fits the share of such rows. If so, it is added to `interactive`."""
        if first := row.request.interactive and interactive.free_rows(row, self._max_rows // 2, cache_tokens // 2) > 0:
            interactive.add([row])
        return first

    def _send_back(self, rows: list[PartialCompletion]) -> None:
        self._runner.drop(set(rows))
        rows = self._past_intake(sorted(rows, key=lambda row: row.arrival))
        self._waiting.extendleft([row] for row in reversed(rows))

    def _admit(self, cache_tokens: int) -> list[PromptRows]:
        if not self._waiting:
            return []
        admitted = self._admit_interactive(cache_tokens)
        batch = Footprint([*self._runner.rows, *(row for group in admitted for row in group)])
        prefill = sum(map(self._new_tokens, admitted))
        while self._waiting:
            group = self._waiting[0]
            prefill += self._new_tokens(group)
            free = max(batch.free_rows(group[0], self._max_rows, cache_tokens), not batch.rows)
            # A group waits until all of it fits, so that its prompt is computed once, unless it never would.
            if (batch.rows and len(group) > free) or (admitted and prefill > self._max_prefill):
                break
            if not self._pixels.ready(self._unseen(group)):
                break
            self._waiting.popleft()
            if rest := group[free:]:
                self._waiting.appendleft(rest)
            admitted.append(group[:free])
            batch.add(admitted[-1])
        return admitted

    def _admit_interactive(self, cache_tokens: int) -> list[PromptRows]:
        if not (candidates := [group for group in self._waiting if group[0].request.interactive]):
            return []
        interactive = Footprint(row for row in self._runner.rows if row.request.interactive)
        admitted: list[PromptRows] = []
        prefill = 0
        for group in candidates:
            if admitted and prefill + self._new_tokens(group) > self._max_prefill:
                break
            if interactive.free_rows(group[0], self._max_rows // 2, cache_tokens // 2) >= len(group):
                interactive.add(group)
                self._waiting.remove(group)
                admitted.append(group)
                prefill += self._new_tokens(group)
        others = sorted((row for row in self._runner.rows if not row.request.interactive), key=lambda row: row.arrival)
        while admitted and others and interactive.free_rows(others[0], self._max_rows, cache_tokens):
            interactive.add([others.pop(0)])
        if admitted and others:
            self._send_back(others)
        return admitted


def _setting(row: PartialCompletion) -> tuple[object, ...]:
    """What the rows of a group have in common, besides their tokens."""
    request = row.request
    return row.limit, request.images, request.adapter_key, request.episode, request.interactive
