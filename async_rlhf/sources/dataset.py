"""The batch source of SFT, reward models and DPO: rows that bring their own responses."""

import asyncio
import base64
import hashlib
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, cast

import numpy as np

from async_rlhf.batch import Batch, PromptGroup, Response, SampleRef, Scored, responses_of
from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.cluster.remote_value import RemoteValue
from async_rlhf.data.example_set import ExampleSet
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.resources import RunResources
from async_rlhf.sources.summary import samples_per_step, text_fields, token_fields
from async_rlhf.tasks import cancel, observe
from async_rlhf.types import Example, Reward, Sample
from async_rlhf.worker.messages import TrajectoryRef, TrajectoryStats

_RENAMED = {"actor_grad_norm": "grad_norm", "actor_lr": "lr"}
_UNREPORTED = ("kl_coef", "reward_mean_square")


class DatasetSource:
    """A `BatchSource`. A batch is complete as soon as it has been read from the disk."""

    def __init__(self, run: RunResources, roles: RoleSet, resumed: RunState | None) -> None:
        self._config, self._feed, self._tokenizer = run.config, run.inputs.feed, run.inputs.prompter.tokenizer
        examples = run.inputs.training
        self._step = resumed.step if resumed else 0
        self._counts = Counter(
            resumed.counters if resumed else {f"dropped/{why}": n for why, n in examples.left_out.items()}
        )
        self._open: list[Batch] = []
        self._reading: asyncio.Task[None] | None = None
        self._sums: ReferenceSums | None = None
        if any(role.spec.summed for role in roles.scoring):
            reference = getattr(run.config, run.config.model_section("ref")).model_name_or_path
            self._sums = ReferenceSums(examples, reference, resumed.data.get("reference") if resumed else None)

    def open(self) -> Batch:
        self._step += 1
        self._open.append(batch := Batch(self._step))
        self._reading = asyncio.create_task(self._read(batch))
        self._reading.add_done_callback(observe)
        return batch

    async def _read(self, batch: Batch) -> None:
        if batch.step <= (self._config.train.max_steps or batch.step):
            examples = cast(list[Example], await self._feed.take(self._config.kind.rows_per_step))
            for group in groups_of(examples, self._sums):
                batch.add(group)
        batch.complete = True

    def request(self, step: int) -> None:
        """Nothing waits for this, since a fixed row cannot go stale."""

    async def until(self, condition: Callable[[], object]) -> None:
        assert self._reading
        await asyncio.shield(self._reading)

    def rewarded(self, batch: Batch) -> tuple[list[SampleRef], list[Reward]]:
        return with_margins(list(batch.members.values()))

    async def weights_changed(self) -> None:
        """There are no engines."""

    def retire(self, batch: Batch) -> None:
        self._open.remove(batch)

    def take_counts(self) -> dict[str, int]:
        counts, self._counts = self._counts, Counter()
        return counts

    def summarise(
        self, scored: Scored, counts: Mapping[str, int], results: Mapping[str, float]
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        stats = [sample.response.stats for sample in scored.samples]
        metrics = {_RENAMED.get(name, name): value for name, value in results.items() if name not in _UNREPORTED}
        metrics |= {
            "epoch": scored.samples[0].group.prompt.epoch + 1,
            "samples": len(stats),
            "total_length": fmean(each.prompt_length + each.response_length for each in stats),
            "response_tokens": sum(each.response_length if self._config.paired else each.actions for each in stats),
            "truncated": fmean(sample.response.sample.truncated for sample in scored.samples),
            **counts,
        }
        wanted = samples_per_step(self._config, streamed=False)
        return metrics, [self._record(sample) for sample in scored.samples[: None if wanted < 0 else wanted]]

    def _record(self, sample: SampleRef) -> dict[str, Any]:
        """With special tokens, so that it shows exactly what was trained."""
        index, example = sample.key[1], cast(Example, sample.group.prompt)
        sequence = example.trajectories[index].last
        return {
            "row": example.row,
            "sample": index,
            **text_fields(self._tokenizer, sequence, special=True),
            "label": ("chosen", "rejected")[index] if self._config.paired else None,
            "truncated": example.truncated[index],
            **token_fields(sequence),
        }

    def check_end(self, trained: bool) -> None:
        """Rows are left out while they are loaded, so a batch is empty only at the end."""

    def state(self) -> tuple[dict[str, Any], dict[str, int]]:
        position = self._feed.state([group.prompt for batch in self._open for group in batch.members.values()])
        if self._sums and self._config.kind.epochs > 1:
            position["reference"] = self._sums.state()
        return position, dict(self._counts)

    def rewind(self, state: RunState) -> None:
        self._feed.restore(state.data)

    async def close(self) -> None:
        await cancel([self._reading] if self._reading else [])


class ReferenceSums:
    """The reference's log-probability of each response of a set of pairs, or NaN until it has been computed."""

    def __init__(self, examples: ExampleSet, reference: str, saved: Mapping[str, Any] | None = None) -> None:
        self.values = np.full((len(examples), 2), np.nan, "<f8")
        self._key = hashlib.blake2b(reference.encode() + examples.digests.tobytes(), digest_size=16).hexdigest()
        if saved and (saved["format"], saved["key"]) == (1, self._key):  # other tokens, or another model, score anew
            self.values.ravel()[:] = np.frombuffer(zlib.decompress(base64.b64decode(saved["sums"])), "<f8")

    def state(self) -> dict[str, Any]:
        return {"format": 1, "key": self._key, "sums": base64.b64encode(zlib.compress(self.values.data, 1)).decode()}


def groups_of(examples: Sequence[Example], sums: ReferenceSums | None) -> list[PromptGroup]:
    groups = []
    for number, example in enumerate(examples):
        responses = [
            Response(Sample("", "", truncated=truncated), TrajectoryStats.of(trajectory))
            for trajectory, truncated in zip(example.trajectories, example.truncated, strict=True)
        ]
        tokens = TrajectoryRef(RemoteValue(value={0: list(example.trajectories)}), 0)
        own = sums.values[example.row] if sums else None
        groups.append(PromptGroup(number, example, responses, tokens, scorable=True, accepted=True, sums=own))
    return groups


def with_margins(groups: Sequence[PromptGroup]) -> tuple[list[SampleRef], list[Reward]]:
    """All that a data set says of rewards is by how much a pair's first sample should win."""
    samples = list(responses_of(groups))
    margins = [0.0 if sample.key[1] else cast(Example, sample.group.prompt).margin for sample in samples]
    return samples, [Reward(margin, margin) for margin in margins]
