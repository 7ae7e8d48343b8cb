"""A prompt on its way through generation and its rewards, and the batch of them that one step trains on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from async_rlhf.algorithms.running_baseline import RunningBaseline
from async_rlhf.cluster.remote_value import RemoteValue
from async_rlhf.types import Chat, Experience, Outcome, Prompt, Reward, Sample
from async_rlhf.worker.messages import Key, Selection, TrajectoryRef, TrajectoryStats


class RatedAs(NamedTuple):
    """Where a served reply is in the journal."""

    place: int
    choice: int
    ids: list[str]  # of each sequence's completion


@dataclass(slots=True, eq=False)
class Response:
    sample: Sample
    stats: TrajectoryStats
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by grader
    cut: bool = False  # the reward model saw only the end of its text
    chat: Chat | None = None  # what an agent's last sequence was rendered from
    greedy_turns: int = 0  # replies that an agent asked for at temperature 0, which are not trained
    rated: RatedAs | None = None


@dataclass(slots=True, eq=False)
class PromptGroup:
    """One prompt and its group of responses."""

    id: int  # its place in the order of admission
    prompt: Prompt
    responses: list[Response] = field(default_factory=list)
    tokens: TrajectoryRef | None = None  # the responses' trajectories, in the same order
    scorable: bool = False  # the models may score it
    accepted: bool = False  # its rewards are in, and it is sure to be trained on
    uses_reward_model: bool = True  # if the run has one
    sums: np.ndarray | None = None  # per response, from a role that is `summed`: NaN until then, and kept by the source
    baseline: RunningBaseline | None = None  # what its rewards are compared with, if not with each other

    @property
    def size(self) -> int:
        return sum(r.stats.prompt_length + r.stats.response_length for r in self.responses)

    def chat_of(self, index: int) -> Chat | None:
        """The chat that a response answers. It is not known if an agent has changed the prompt's text."""
        response = self.responses[index]
        return response.chat or (self.prompt.chat if response.sample.prompt == self.prompt.text else None)


class SampleRef(NamedTuple):
    """One response, and where it belongs."""

    key: Key
    group: PromptGroup
    response: Response


class Batch:
    """The groups of one step. The pipeline fills it while the scoring roles read from it.

    Every question that a reader asks takes constant time, since readers ask after every change.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.members: dict[int, PromptGroup] = {}  # by id, in order of admission
        self.complete = False  # it takes no more members, unless one is dropped
        self.overdue = False  # it has waited long enough for a stream
        self.scorable: list[PromptGroup] = []  # in the order in which they became so; some may be dropped later
        self.tokens_before: list[int] = [0]  # running total over `scorable`
        self.unscorable = 0
        self.undecided = 0

    @property
    def generated(self) -> bool:
        return self.complete and not self.unscorable

    @property
    def closed(self) -> bool:
        return self.complete and not self.undecided

    def add(self, group: PromptGroup) -> None:
        self.members[group.id] = group
        self.unscorable += 1
        self.undecided += not group.accepted
        if group.scorable:
            self.offer(group)

    def offer(self, group: PromptGroup) -> None:
        self.unscorable -= 1
        self.scorable.append(group)
        self.tokens_before.append(self.tokens_before[-1] + group.size)

    def remove(self, group: PromptGroup) -> None:
        del self.members[group.id]
        self.unscorable -= not group.scorable
        self.undecided -= 1


@dataclass(frozen=True)
class Scored:
    """A batch that is ready to be trained on."""

    batch: Batch
    samples: list[SampleRef]  # without those whose reward failed
    rewards: list[Reward]
    experiences: RemoteValue[list[Experience]]
    metrics: dict[str, float]


def responses_of(groups: Iterable[PromptGroup]) -> Iterator[SampleRef]:
    for group in groups:
        for index, response in enumerate(group.responses):
            yield SampleRef((group.id, index), group, response)


def select(samples: Sequence[SampleRef]) -> Selection:
    return _selection([key for key, _, _ in samples], {group.id: group for _, group, _ in samples})


def share_out(groups: Sequence[PromptGroup], ranks: int, *, chats: bool = False) -> list[Selection]:
    """Equal shares of the tokens, as runs of consecutive samples, so that groups mostly stay together.

    With `chats`, a share has the prompts' messages too. Samples of one prompt share them, so they are sent once.
    """
    # Every role does this for every sample, so it makes nothing but the keys.
    keys = [(group.id, index) for group in groups for index in range(len(group.responses))]
    sizes = [r.stats.prompt_length + r.stats.response_length for group in groups for r in group.responses]
    shares: list[list[Key]] = [[] for _ in range(ranks)]
    before, total = 0, sum(sizes)
    for key, size in zip(keys, sizes, strict=True):
        shares[(2 * before + size) * ranks // (2 * total)].append(key)  # by the sample's middle
        before += size
    by_id = {group.id: group for group in groups}
    return [_selection(share, by_id, chats) for share in shares]


def _selection(keys: list[Key], groups: Mapping[int, PromptGroup], chats: bool = False) -> Selection:
    tokens = {group_id: ref for group_id in dict(keys) if (ref := groups[group_id].tokens)}
    prompts = {key: chat for key in keys if (chat := groups[key[0]].chat_of(key[1]))} if chats else {}
    return Selection(keys, tokens, prompts)
