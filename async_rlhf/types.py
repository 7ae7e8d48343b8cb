"""The vocabulary that all packages share. It needs numpy alone, so it is cheap to import and to ship.

A *prompt* is answered by a group of *samples*. A sample's text stays with the driver, and its tokens, the
*trajectory*, stay with the workers. An *action* is a response token that the policy sampled, as opposed to
one that an environment added. Arrays marked "per action" hold one entry for each, in order.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
FinishReason = Literal["stop", "length"]
SpanKind = Literal["work", "wait", "handover"]
Messages = list[dict[str, Any]]

SERVED_GROUP = -1  # a step's rated replies are one group, with this id, since each is alone with its prompt


@dataclass(frozen=True, slots=True)
class Image:
    """A picture, as a file that is known to open. It stays compressed until a model needs its pixels."""

    digest: bytes  # of the file
    size: tuple[int, int]  # width and height, once it is turned upright
    file: bytes = field(compare=False, repr=False)


class PlacedImage(NamedTuple):
    """An image in a sequence of tokens. `start:end` reaches from its first placeholder token to its last.

    Only these placeholders stand for pixels. One that the policy has sampled is a token like any other.
    """

    image: Image
    start: int
    end: int

    def moved(self, by: int) -> "PlacedImage":
        return PlacedImage(self.image, self.start + by, self.end + by)


Images = tuple[PlacedImage, ...]  # in order


@dataclass(frozen=True, slots=True)
class Chat:
    """What a chat template is given."""

    messages: Messages  # as they were written, but without null fields. An image is {"type": "image", "image": Image}
    tools: list[dict[str, Any]] | None = None  # JSON schemas
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the template's variables, such as enable_thinking


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """One row of the data, rendered and tokenised."""

    row: int  # index in the data, or in order of arrival for a stream
    text: str  # after the input template and the chat template
    token_ids: Ints
    label: Any = None  # as it was written
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row
    source: str = "default"  # the data source that evaluation reports it under
    epoch: int = 0
    id: str | int | None = None  # the caller's own id, from the row's "id" column
    chat: Chat | None = None  # if the prompt went through the chat template
    environment: str = ""  # empty in a run that lists none
    repeat: int = 0  # how often its environment had run out of prompts and started again
    images: Images = ()  # `text` has one mark for each, which `token_ids` spells out

    def seed(self, run_seed: int, sample: int, turn: int | str = 0) -> int:
        """A 63-bit seed that depends on nothing but the sample's identity."""
        visit = f"{self.environment}/{self.repeat}" if self.environment else self.epoch
        key = f"{run_seed}/{visit}/{self.row}/{sample}/{turn}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 1


class _TokenList:
    """A field that reads as a list of ints and is kept as an array, which takes a tenth of the memory."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sample: object, owner: type) -> list[int]:
        # Asked of the class, it gives the field's default, which dataclasses want immutable.
        return () if sample is None else vars(sample)[self._name].tolist()  # type: ignore[return-value]

    def __set__(self, sample: object, tokens: Sequence[int] | Ints) -> None:
        vars(sample)[self._name] = np.asarray(tokens, np.int32)


@dataclass(frozen=True)
class Sample:
    """What a reward function judges."""

    prompt: str
    response: str  # without special tokens
    label: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    raw_response: str = ""  # with special tokens
    truncated: bool = False  # it ran into a limit instead of ending by itself
    messages: Messages | None = None  # the prompt as a chat, if it went through a chat template
    response_ids: _TokenList = _TokenList()
    prompt_ids: _TokenList = _TokenList()
    evaluating: bool = False  # it is from an evaluation, and is not trained on
    environment: str | None = None  # its name, in a run that lists environments


class TokenSequence(NamedTuple):
    """Tokens that follow each other, and which of them are actions."""

    prompt_ids: Ints  # never empty
    response_ids: Ints
    action_mask: NDArray[np.bool_]  # per response token
    images: Images = ()  # in the prompt and the response together


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """A sample's tokens, exactly as they were sampled.

    Most samples are one sequence. An agent that rewrites its history, or asks sub-agents, makes several. The first
    three fields are then the sequence of its last reply, and `earlier` has the others. Each action belongs to one
    sequence, and the arrays "per action" run through all of them, in the order of `sequences`.
    """

    prompt_ids: Ints
    response_ids: Ints
    action_mask: NDArray[np.bool_]
    log_probs: Floats  # per action: the log-probability that it was sampled with
    versions: Ints  # per action: how many steps the sampling weights had been trained for
    earlier: tuple[TokenSequence, ...] = ()
    temperatures: Floats | None = None  # per action, if an agent chose another than the run's
    top_ps: Floats | None = None  # likewise
    reply_mask: NDArray[np.bool_] | None = None  # like `action_mask`, but true for greedy replies too, if it has any
    images: Images = ()  # of the last sequence

    @property
    def sequences(self) -> tuple[TokenSequence, ...]:
        return *self.earlier, TokenSequence(self.prompt_ids, self.response_ids, self.action_mask, self.images)

    def split(self) -> list["Trajectory"]:
        """A trajectory for each sequence, with its own part of the arrays that are per action."""
        if not self.earlier:
            return [self]
        ends = accumulate((int(sequence.action_mask.sum()) for sequence in self.sequences), initial=0)
        return [
            Trajectory(
                sequence.prompt_ids,
                sequence.response_ids,
                sequence.action_mask,
                self.log_probs[start:end],
                self.versions[start:end],
                temperatures=_part(self.temperatures, start, end),
                top_ps=_part(self.top_ps, start, end),
                images=sequence.images,
            )
            for sequence, (start, end) in zip(self.sequences, pairwise(ends), strict=True)
        ]

    def __len__(self) -> int:
        """The tokens of the last sequence."""
        return len(self.prompt_ids) + len(self.response_ids)


def _part(array: Floats | None, start: int, end: int) -> Floats | None:
    return None if array is None else array[start:end]


@dataclass(frozen=True, slots=True, eq=False)
class Example(Prompt):
    """A row that brings its own responses, for SFT, a reward model or DPO. A pair's chosen sample comes first."""

    trajectories: tuple[Trajectory, ...] = ()  # a chat has several if its template rewrites earlier turns
    truncated: tuple[bool, ...] = ()  # per trajectory
    margin: float = 0.0


@dataclass(frozen=True, slots=True)
class Reward:
    """A reward source's answer for one sample."""

    reward: float  # always finite
    score: float  # what dynamic filtering reads; the reward unless the source says otherwise
    logs: Mapping[str, float] = field(default_factory=dict)  # averaged into the step's metrics, by these names


@dataclass(frozen=True, slots=True)
class Failure:
    """A sample could not be judged. It is left out and counted, and never becomes a score."""

    cause: str  # with the traceback, if there is one


Outcome = Reward | Failure


@dataclass(frozen=True, slots=True, eq=False)
class Experience:
    """A sample that is ready to be trained on. Every array is per action."""

    trajectory: Trajectory
    advantages: Floats
    returns: Floats | None = None  # with a critic
    old_values: Floats | None = None  # with a critic
    old_log_probs: Floats | None = None  # None: the training forward itself gives them
    ref_log_probs: Floats | None = None  # when the loss reads them
    pair: int | None = None  # the two samples of a preference pair have one number, and are computed together
    offset: float = 0.0  # is taken off its score before a pair is compared: a margin, or the reference's log-prob
    episode: int | None = None  # after `split`: the sequences of one episode have one number
    episode_actions: int | None = None  # after `split`: the actions of all of them

    def split(self, episode: int) -> list["Experience"]:
        """An experience for each sequence that has actions. Together they weigh as much as this one."""
        if not self.trajectory.earlier:
            return [self]
        sequences = [sequence for sequence in self.trajectory.split() if len(sequence.log_probs)]
        ends = accumulate((len(sequence.log_probs) for sequence in sequences), initial=0)
        return [
            Experience(
                sequence,
                self.advantages[start:end],
                returns=_part(self.returns, start, end),
                old_values=_part(self.old_values, start, end),
                old_log_probs=_part(self.old_log_probs, start, end),
                ref_log_probs=_part(self.ref_log_probs, start, end),
                episode=episode,
                episode_actions=len(self.advantages),
            )
            for sequence, (start, end) in zip(sequences, pairwise(ends), strict=True)
        ]

    @property
    def sample_actions(self) -> int:
        """The actions of the whole sample, even if this is one of its sequences."""
        return self.episode_actions or len(self.advantages)


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of time on a device group, in seconds since the epoch."""

    name: str  # like "critic.forward"
    group: str
    start: float
    end: float
    step: int
    rank: int = 0
    kind: SpanKind = "work"
    tokens: int | None = None  # that this rank passed through a model; None for generating and waiting
