"""The vocabulary that all packages share. It needs numpy alone, so it is cheap to import and to ship.

A row of the data becomes a `Prompt`, and the policy answers it with a group of samples. For each sample:
- The driver holds a `Response`. It has the text, as the `Sample` that graders get, and the `Reward` that they give.
- The workers hold a `Trajectory`, which is the tokens. With its advantages it becomes an `Experience`, for the loss.

An *action* is a response token that the policy sampled, as opposed to one that an environment added. An array that is
"per action" has one entry for each, in order.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from async_rlhf.token_arrays import Array, TokenArrays, cut, read

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
FinishReason = Literal["stop", "length"]
IdPrefix = Literal["chatcmpl-", "cmpl-", "resp_", "msg_"]  # of a served reply's id, by which its text is erased
SpanKind = Literal["work", "wait", "handover", "driver", "step", "part"]
Messages = list[dict[str, Any]]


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
    """A conversation, with all else that a chat template is given."""

    messages: Messages  # as they were written, but without null fields. An image is {"type": "image", "image": Image}
    tools: list[dict[str, Any]] | None = None  # JSON schemas
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the template's variables, such as enable_thinking


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """One row of the data, rendered and tokenised.

    For example: Prompt(row=0, text="What is 2 + 2?", token_ids=np.int32([9, 4, 17, 30, 17, 6]), label="4")
    """

    row: int  # index in the data, or in order of arrival for a stream
    text: str  # after the input template and the chat template
    token_ids: Ints  # none if the row leaves its prompt to an agent
    label: Any = None  # as it was written
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row
    source: str = "default"  # the name of its data set, under which evaluation reports it
    epoch: int = 0
    id: str | int | None = None  # the caller's own id, from the row's "id" column
    chat: Chat | None = None  # if the prompt went through the chat template
    environment: str = ""  # empty in a run that lists none
    repeat: int = 0  # how often its environment had run out of prompts and started again
    images: Images = ()  # `text` has one placeholder for each, and `token_ids` as many as the image takes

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
    """The text of one response to a prompt, as a reward function is given it."""

    prompt: str  # after the input and chat templates
    response: str  # without special tokens
    label: Any = None  # the column that `data.label_key` names, as it was written
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row
    raw_response: str = ""  # with special tokens; `prompt + raw_response` is the text of the whole sequence
    truncated: bool = False  # it ran into a limit instead of ending by itself
    messages: Messages | None = None  # the prompt as a chat, if it went through a chat template
    response_ids: _TokenList = _TokenList()  # the response's tokens, as a list
    prompt_ids: _TokenList = _TokenList()  # the prompt's
    evaluating: bool = False  # it is from an evaluation, and is not trained on
    environment: str | None = None  # its name, in a run that lists environments
    player: str | None = None  # its name, in an episode with several players


@dataclass(frozen=True)
class Reply:
    """The policy's answer to one prompt of `Trainer.generate`."""

    text: str  # up to a stop string, and without the calls of `tools`
    token_ids: list[int]  # all that were sampled
    finish_reason: FinishReason  # "stop" or "length"
    policy_version: int  # how many steps the weights had been trained for when the reply began
    id: str  # names the reply to a live run's `feedback` and `forget`
    log_probs: list[float]  # per token
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form
    prompt_ids: list[int] = field(default_factory=list)  # after the templates
    allowed: list[str] = field(default_factory=list, repr=False)  # per token under a schema, for a `Datum`


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Tokens that follow each other, which of them are actions, and what is known about each action.

    An agent's two replies, with a tool's output between them:

        prompt_ids           [5, 6, 7]
        response_ids         [   8,    9,    30,    31,   10]
        action_mask          [True, True, False, False, True]
        arrays["log_probs"]  [-0.1, -2.3,               -0.7]

    Sampled actions have the arrays "log_probs", with which they were drawn, and "versions", the number of steps that
    the weights had been trained for. They have "temperatures", "top_ps" and "top_ks" if those were not the run's, and
    any other array that their engine reported. A data set's tokens have none.
    """

    prompt_ids: Ints  # never empty
    response_ids: Ints
    action_mask: NDArray[np.bool_]  # per response token
    arrays: TokenArrays = field(default_factory=dict)  # per action
    images: Images = ()  # in the prompt and the response together
    # Marks every token that the policy wrote, with greedy turns, which are not actions. None if it is `action_mask`.
    reply_mask: NDArray[np.bool_] | None = None

    @classmethod
    def of_reply(cls, prompt_ids: Ints, response_ids: Ints, arrays: TokenArrays, images: Images = ()) -> Self:
        """A prompt with one reply, all of whose tokens are actions."""
        return cls(prompt_ids, response_ids, np.ones(len(response_ids), bool), arrays, images)

    @property
    def actions(self) -> int:
        return int(np.count_nonzero(self.action_mask))

    @property
    def reads(self) -> NDArray[np.intp]:
        """The position before each action, in the prompt and the response together."""
        return len(self.prompt_ids) - 1 + np.flatnonzero(self.action_mask)

    @property
    def content(self) -> NDArray[np.int64]:
        """All its tokens, as `with_images` gives them."""
        return with_images(np.concatenate([self.prompt_ids, self.response_ids]), self.images)

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A sample's tokens, exactly as they were sampled.

    Most samples are one sequence. An agent that rewrites its history, or asks sub-agents, makes several. Each action
    belongs to exactly one of them.
    """

    sequences: Sequence[TokenSequence]

    @property
    def last(self) -> TokenSequence:
        """The sequence of the last reply, which is the one that graders see."""
        return self.sequences[-1]

    @property
    def actions(self) -> int:
        return sum(sequence.actions for sequence in self.sequences)

    @property
    def log_probs(self) -> Floats:
        """Per action: the log-probability that it was sampled with."""
        return np.concatenate([sequence.arrays["log_probs"] for sequence in self.sequences])

    def array(self, name: str, default: ArrayLike | None = None) -> Array:
        """Per action, through all sequences. An action that has no entry gets `default`."""
        return read([(sequence.actions, sequence.arrays) for sequence in self.sequences], name, default)


@dataclass(frozen=True, slots=True, eq=False)
class Example(Prompt):
    """A row that brings its own responses, to learn from a data set. A pair's chosen sample comes first."""

    trajectories: tuple[Trajectory, ...] = ()  # a chat has several if its template rewrites earlier turns
    truncated: tuple[bool, ...] = ()  # per trajectory
    margin: float = 0.0
    # The rest is for KTO, where `label` says whether the reply is good.
    twins: tuple[Trajectory, ...] = ()  # its prompt with another row's reply, which is scored and never trained
    rarity: float = 1.0  # 1 over the share of its label, in its update or else in its data set
    borrowed: bool = False  # it fills in for a label that its update lacks, and has its own turn in the epoch too


@dataclass(frozen=True, slots=True)
class Reward:
    """A grader's answer for one sample."""

    reward: float  # always finite
    score: float  # OpenRLHF's name for what dynamic filtering reads; by default it is the reward
    logs: Mapping[str, float] = field(default_factory=dict)  # averaged into the step's metrics, by these names


@dataclass(frozen=True, slots=True)
class Failure:
    """A grader's answer for a sample that it could not judge. The sample is left out and counted, and gets no score."""

    cause: str  # with the traceback, if there is one


Outcome = Reward | Failure


class TrajectoryStats(NamedTuple):
    """The sizes and the age of a trajectory, which is all that the driver needs to know about it."""

    prompt_length: int  # of several sequences: their tokens, with a shared prefix once, less `response_length`
    response_length: int  # of all its sequences
    actions: int  # how many
    version: int | None  # of its oldest action, if it has any
    sequences: int = 1

    @classmethod
    def of(cls, trajectory: Trajectory) -> Self:
        sequences = trajectory.sequences
        prompt = min(len(sequence.prompt_ids) for sequence in sequences)
        response = sum(len(sequence.response_ids) for sequence in sequences)
        if len(sequences) > 1:
            prompt = max(prompt, _distinct_tokens(sequences) - response)
        oldest = [int(np.min(versions)) for each in sequences if len(versions := each.arrays.get("versions", ()))]
        return cls(prompt, response, trajectory.actions, min(oldest, default=None), len(sequences))


def _distinct_tokens(sequences: Sequence[TokenSequence]) -> int:
    """A prefix that sequences share counts once, as it is computed once."""
    ordered = sorted((each.content for each in sequences), key=np.ndarray.tobytes)
    shared = (np.cumprod(a[: len(b)] == b[: len(a)]).sum() for a, b in pairwise(ordered))
    return int(sum(map(len, ordered)) - sum(shared))


def with_images(tokens: Ints, images: Images) -> NDArray[np.int64]:
    """The tokens, with a number for each image at that image's positions."""
    content = tokens.astype(np.int64)
    for image, start, end in images:
        content[start:end] = -1 - int.from_bytes(image.digest[:7])
    return content


@dataclass(slots=True, eq=False)
class Response:
    """One of the policy's answers: its text, and how it has been judged."""

    sample: Sample
    stats: TrajectoryStats
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by grader
    reward: Reward | None = None  # what it is trained with; None before that is known, and if a grader has failed
    reward_input_cut: bool = False  # the reward model saw only the end of its text
    chat: Chat | None = None  # what an agent's last sequence was rendered from
    greedy_turns: int = 0  # replies that an agent asked for at temperature 0, which are not trained
    trainable: bool = True  # False if the policy had no choice in any of an agent's replies
    error: str = ""  # with which its agent ended, if that raised one
    refusal: str = ""  # the first request of its agent that the endpoint refused, except for the episode's limits
    trajectory: Trajectory | None = None  # an agent's, until the workers hold it
    others: Sequence["Response"] = ()  # those of the episode's other players, until the group holds them
    episode: int | None = None  # an agent's: its number in the group, which the players of an episode share


@dataclass(frozen=True, eq=False)
class Experience:
    """A sample that is ready to be trained on: its trajectory, with what the algorithm has worked out for each action.

    Every array is per action. `split` cuts them all, so a new one needs nothing but its field.
    """

    trajectory: Trajectory
    advantages: Floats
    returns: Floats | None = None  # with a critic
    old_values: Floats | None = None  # with a critic
    old_log_probs: Floats | None = None  # None: the training forward itself gives them
    ref_log_probs: Floats | None = None  # when the loss reads them
    old_kept_mass: Floats | None = None  # with `old_log_probs`, as in a model's `Output`
    old_entropy: Floats | None = None  # with `old_log_probs`
    prompt: int | None = None  # the samples that answer one prompt share a number
    pair: int | None = None  # the two samples of a preference pair share an id, and are computed together
    # In DPO and KTO it is this sample's log-prob under the reference. In rm, both samples of a pair have the margin.
    offset: float = 0.0
    kl: float = 0.0  # in KTO: the estimate for its whole update
    episode: int | None = None  # after `split`: the sequences of one episode share an id
    episode_actions: int | None = None  # after `split`: the actions of all of them

    def split(self, episode: int) -> list["Experience"]:
        """An experience for each sequence that has actions. In the loss they have this one's total weight."""
        if len(self.trajectory.sequences) == 1:
            return [self]
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        sequences = [sequence for sequence in self.trajectory.sequences if sequence.actions]
        spans = pairwise(accumulate((sequence.actions for sequence in sequences), initial=0))
        whole = replace(self, episode=episode, episode_actions=len(self.advantages))
        return [
            replace(whole, trajectory=Trajectory([sequence]), **cut(arrays, *span))
            for sequence, span in zip(sequences, spans, strict=True)
        ]

    @property
    def sample_actions(self) -> int:
        """The actions of the whole sample, even if this is one of its sequences."""
        return self.episode_actions or len(self.advantages)


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of time on a device group or in the driver, in Unix time."""

    name: str  # like "critic.forward"
    group: str  # the device group's name, or a row of the driver's such as "rewards"
    start: float
    end: float
    step: int
    rank: int = 0
    kind: SpanKind = "work"
    tokens: int | None = None  # that this rank passed through a model; None for generating and waiting
