"""A prompt on its way through generation and judging, and the batch of them that one step trains on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from async_rlhf.cluster.stored import Stored
from async_rlhf.driver.protocol import Extent, Key, Selection, Tokens
from async_rlhf.samples import Experience, Outcome, Prompt, Sample, Verdict


@dataclass(slots=True, eq=False)
class Response:
    sample: Sample
    extent: Extent
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by reward source


@dataclass(slots=True, eq=False)
class Rollout:
    """One prompt and its group of responses."""

    ticket: int  # its place in the order of admission
    prompt: Prompt
    responses: list[Response] = field(default_factory=list)
    tokens: Tokens | None = None  # the responses' trajectories, in the same order
    scorable: bool = False  # the models may score it
    judged: bool = False  # it is sure to be trained on

    @property
    def size(self) -> int:
        return sum(r.extent.prompt_length + r.extent.response_length for r in self.responses)


class Batch:
    """The rollouts of one step. The pipeline fills it while the scoring roles read from it.

    Every question that a reader asks takes constant time, since readers ask after every change.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.members: dict[int, Rollout] = {}  # by ticket, in order of admission
        self.complete = False  # it takes no more members, unless one is dropped
        self.overdue = False  # it has waited long enough for a stream
        self.scorable: list[Rollout] = []  # in the order in which they became so; some may be dropped later
        self.tokens_before: list[int] = [0]  # running total over `scorable`
        self.unscorable = 0
        self.unjudged = 0

    @property
    def generated(self) -> bool:
        return self.complete and not self.unscorable

    @property
    def closed(self) -> bool:
        return self.complete and not self.unjudged

    def add(self, rollout: Rollout) -> None:
        self.members[rollout.ticket] = rollout
        self.unscorable += 1
        self.unjudged += not rollout.judged
        if rollout.scorable:
            self.offer(rollout)

    def offer(self, rollout: Rollout) -> None:
        self.unscorable -= 1
        self.scorable.append(rollout)
        self.tokens_before.append(self.tokens_before[-1] + rollout.size)

    def remove(self, rollout: Rollout) -> None:
        del self.members[rollout.ticket]
        self.unscorable -= not rollout.scorable
        self.unjudged -= 1


@dataclass(frozen=True)
class Scored:
    """A batch that is ready to be trained on."""

    batch: Batch
    samples: list[tuple[Key, Rollout, Response]]  # without those whose reward failed
    verdicts: list[Verdict]
    experiences: Stored[list[Experience]]
    metrics: dict[str, float]


def responses_of(rollouts: Iterable[Rollout]) -> Iterator[tuple[Key, Rollout, Response]]:
    for rollout in rollouts:
        for index, response in enumerate(rollout.responses):
            yield (rollout.ticket, index), rollout, response


def select(samples: Sequence[tuple[Key, Rollout]]) -> Selection:
    groups = {rollout.ticket: rollout.tokens for _, rollout in samples if rollout.tokens}
    return Selection([key for key, _ in samples], groups)


def share_out(rollouts: Sequence[Rollout], ranks: int) -> list[Selection]:
    """Equal shares of the tokens, as runs of consecutive samples, so that groups mostly stay together."""
    total = sum(rollout.size for rollout in rollouts)
    shares: list[list[tuple[Key, Rollout]]] = [[] for _ in range(ranks)]
    before = 0
    for key, rollout, response in responses_of(rollouts):
        size = response.extent.prompt_length + response.extent.response_length
        shares[(2 * before + size) * ranks // (2 * total)].append((key, rollout))  # by the sample's middle
        before += size
    return [select(share) for share in shares]
