"""Runs an OpenRLHF executor in an agent file's process, behind a thread-safe stand-in for its engine.

Executors may keep the engine that their first episode got, and call it for all episodes from a server's thread. So
there is one engine per process, and a call finds its episode through a context variable. A call without one is
*shared*: it borrows a turn and a seed from the running episode that has had the fewest.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import copy
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import PIL.Image

from async_rlhf.compat.images import ProcessorTokenizer, as_pictures, images_in, pixel_digest
from async_rlhf.compat.sampling import RequestOutput, SamplingParams, to_output, to_sampling
from async_rlhf.compat.structured import grammar_of, structured_outputs
from async_rlhf.compat.token_log import SampledTokenLog
from async_rlhf.data.chats import IMAGES_OFF
from async_rlhf.data.prompt_images import PromptImages
from async_rlhf.data.rows import BadRow
from async_rlhf.engines.engine import Completion, Request
from async_rlhf.environments.agents.assembly import assemble, nothing_generated
from async_rlhf.environments.agents.endings import AgentFailure, may_be_the_policys_fault, ran_out_of_room
from async_rlhf.environments.agents.turns import EpisodeOver, PlayedSequence, Turns, as_ids, no_prompt
from async_rlhf.environments.rewards.outcomes import UnusableError, from_error, from_openrlhf
from async_rlhf.errors import RewardError
from async_rlhf.types import Failure, Image, Images, Ints, Response

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Episode:
    """One running episode of an executor."""

    turns: Turns
    generate: Callable[[Request, bool], Awaitable[list[Completion]]]
    since: int  # the token log's size at its start
    cancelled: bool = False
    lent: set[concurrent.futures.Future[None]] = field(default_factory=set)  # shared calls in flight
    # Its latest tokens and the actions among them, in case the executor raises an error and returns nothing.
    tokens: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    ranges: list[tuple[int, int]] = field(default_factory=list)

    originals: dict[bytes, Image] = field(default_factory=dict)  # of the pictures that it was given, by their pixels

    def pictures(self) -> list[PIL.Image.Image]:
        """The row's images. Blocking."""
        images = [each.image for each in self.turns.prompt.images]
        pictures = as_pictures(images)
        self.originals = dict(zip(map(pixel_digest, pictures), images, strict=True))
        return pictures

    def extend(self, context: Ints, reply: Ints) -> None:
        if not np.array_equal(context[: len(self.tokens)], self.tokens):
            self.ranges = []
        self.tokens = np.concatenate([context, reply])
        self.ranges.append((len(context), len(self.tokens)))


_CURRENT: contextvars.ContextVar[_Episode] = contextvars.ContextVar("executor_episode")


class ExecutorAdapter:
    """Plays episodes with an OpenRLHF executor, which gets this object as its `llm_engine`."""

    def __init__(self, executor: Any, tokenizer: Any, images: PromptImages | None) -> None:
        if not callable(getattr(executor, "execute", None)):
            raise RewardError("its AgentExecutor has no method execute().")
        self._executor = executor
        self._takes_images = "images" in inspect.signature(executor.execute).parameters
        self._images = images
        self._given_tokenizer = ProcessorTokenizer(tokenizer, images) if images else tokenizer
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # guards all below, and the episodes
        self._token_log = SampledTokenLog(images.processor.reserved if images else ())
        self._running: dict[_Episode, None] = {}  # oldest first
        self._id_limit = len(tokenizer)  # a model with a padded vocabulary may sample beyond the tokenizer's
        self._warned = False

    async def play(
        self, turns: Turns, generate: Callable[[Request, bool], Awaitable[list[Completion]]]
    ) -> Response | Failure:
        if not len(turns.prompt.token_ids) and len(turns.prompt.columns) > (turns.prompt.label is not None):
            raise UnusableError(no_prompt(turns.prompt))  # an executor sees no column but the label
        with self._lock:
            episode = _Episode(turns, generate, self._token_log.size)
            self._running[episode] = None
        _CURRENT.set(episode)
        try:
            return await self._played(episode)
        except asyncio.CancelledError:
            episode.cancelled = True
            raise
        finally:
            with self._lock:
                del self._running[episode]
                self._token_log.forget(next(iter(self._running)).since if self._running else self._token_log.size)
                lent = list(episode.lent)
            if lent and not episode.cancelled:  # the driver would cancel them with this episode
                await asyncio.wait([asyncio.wrap_future(call) for call in lent])

    async def generate(
        self, prompt_token_ids: Any, sampling_params: Any, multi_modal_data: Any = None
    ) -> RequestOutput:
        params = copy.copy(sampling_params)  # executors share and change theirs
        context = as_ids(prompt_token_ids, self._id_limit)
        images = await self._images_at(context, dict(multi_modal_data or {}))
        grammar = await asyncio.to_thread(grammar_of, asked) if (asked := structured_outputs(params)) else ""
        while True:
            await asyncio.sleep(0)  # an executor that retries on every error must not hold the loop when we refuse
            call: concurrent.futures.Future[None] = concurrent.futures.Future()
            with self._lock:
                episode, shared = self._episode_of_call()
                # A shared call may be for any episode, so it is made fit for training if one of them is trained.
                samplings = (each.turns.sampling for each in (self._running if shared else [episode]))
                usual = max(samplings, key=lambda each: each.trained)
                sampling = to_sampling(params, usual, episode.turns.rules.max_len, grammar)
                if sampling.max_new_tokens <= 0:
                    raise EpisodeOver("No token is left for another turn.")
                request = episode.turns.request(context, sampling, getattr(params, "n", 1), images)
                if shared:
                    request = replace(request, known_experts=0)  # the episode that trains it has seen none
                    episode.lent.add(call)
            try:
                completions = await episode.generate(request, shared)
                break
            except ConnectionAbortedError:
                if not shared:  # otherwise only the lender has ended, and another takes over
                    raise
            finally:
                with self._lock:
                    episode.lent.discard(call)
                call.set_result(None)
        with self._lock:
            for completion in completions:
                self._token_log.add(request, completion, None if shared else episode)
                self._id_limit = max(self._id_limit, int(completion.token_ids.max()) + 1)
            if not shared:
                episode.extend(context, completions[0].token_ids)
        outputs = [to_output(i, done, request, params, self._tokenizer) for i, done in enumerate(completions)]
        return RequestOutput(context.tolist(), outputs)

    async def read_images(self, given: Any) -> tuple[Image, ...]:
        with _as_agents_fault():
            if not (pictures := images_in(given)):
                return ()
            if not (images := self._images):
                raise UnusableError(f"The agent gave an image, and images are off. {IMAGES_OFF}")
            return await asyncio.to_thread(lambda: images.read(list(map(self._original, pictures))))

    def encode(self, text: str, images: Sequence[Image]) -> list[int]:
        """The tokens of an observation. If it has no marks, its images come first."""
        if self._images and images:
            with _as_agents_fault():
                text = self._images.expand(self._images.in_text(text, len(images)), images)
        return self._tokenizer.encode(text, add_special_tokens=False)

    async def encode_prompt(self, text: str, given: Any) -> tuple[str, list[int], Sequence[Image]]:
        """An episode's first observation, its tokens and its images, which are the row's unless others are `given`.

        If it leaves no room for a reply the episode fails, or with --data.truncate it loses its beginning.
        """
        turns = _CURRENT.get().turns
        original, own = turns.prompt.token_ids.tolist(), tuple(each.image for each in turns.prompt.images)
        images = own if given is None else await self.read_images(given)
        if text == turns.prompt.text and [each.size for each in images] == [each.size for each in own]:
            return text, original, images
        ids = self.encode(text, images)
        if original[:1] == [self._tokenizer.bos_token_id] != ids[:1]:
            ids.insert(0, original[0])
        room = turns.rules.max_len - (turns.rules.max_new_tokens or 1)
        if not 0 < room < len(ids):
            return text, ids, images
        if images or not turns.rules.truncate:
            what = "images and " * bool(images)
            raise UnusableError(f"The first observation has {what}over {room} tokens. Raise --data.max_len.")
        if not self._warned:
            self._warned = True
            log.warning("First observations of over %d tokens lose their beginning. Raise --data.max_len.", room)
        return self._tokenizer.decode(ids[-room:], skip_special_tokens=False), ids[-room:], ()

    def _original(self, picture: Any) -> Any:
        """A row's picture that comes back unchanged is the row's image, and needs no file of its own. Blocking."""
        if not isinstance(picture, PIL.Image.Image):
            return picture
        digest = pixel_digest(picture)
        with self._lock:
            return next((each.originals[digest] for each in self._running if digest in each.originals), picture)

    async def _images_at(self, context: Ints, data: dict[str, Any]) -> Images:
        images = await self.read_images(data.pop("image", None))
        if data:
            raise UnusableError(f"The agent's multi_modal_data has {list(data)}, and only 'image' is supported.")
        if not self._images:
            return ()
        with self._lock:
            given = self._token_log.without_sampled(context)
        with _as_agents_fault():
            return self._images.place(given, images)

    def _episode_of_call(self) -> tuple[_Episode, bool]:
        """The episode whose turn a call takes, and whether the call is shared."""
        own = _CURRENT.get(None)
        if own is not None and own in self._running:
            return own, False
        if not self._running or (own is not None and own.cancelled):
            raise ConnectionAbortedError("The episode has ended.")
        return min(self._running, key=lambda episode: episode.turns.taken), True

    async def _played(self, episode: _Episode) -> Response | Failure:
        try:
            result = await self._execute(episode)
        except Exception as error:
            gave_up = ran_out_of_room(error, ())
            if not (gave_up or (episode.ranges and may_be_the_policys_fault(error, ()))):
                raise
            so_far = {"observation_tokens": episode.tokens, "action_ranges": episode.ranges, "truncated": gave_up}
            played = replace(self._read(episode, so_far), error=from_error(error, episode.turns.prompt.label).cause)
            return played if gave_up else AgentFailure(played.error, played)
        return self._read(episode, result)

    async def _execute(self, episode: _Episode) -> Any:
        turns, extras = episode.turns, dict[str, Any]()
        if self._takes_images:
            extras["images"] = await asyncio.to_thread(episode.pictures) if turns.prompt.images else None
        return await self._executor.execute(
            prompt=turns.prompt.text,
            label="" if turns.prompt.label is None else turns.prompt.label,
            sampling_params=SamplingParams.of(turns.sampling, turns.rules.max_new_tokens),
            max_length=turns.rules.max_len,
            hf_tokenizer=self._given_tokenizer,
            llm_engine=self,
            **extras,
        )

    def _read(self, episode: _Episode, result: Any) -> Response:
        if not isinstance(result, Mapping) or not {"observation_tokens", "action_ranges"} <= result.keys():
            raise UnusableError("The agent's execute() must return a dict with observation_tokens and action_ranges.")
        turns = episode.turns
        tokens = as_ids(result["observation_tokens"], self._id_limit)
        # The two differ in evaluation only, whose samples are not trained on.
        temperatures = {turns.sampling.temperature, turns.rules.temperature}
        with self._lock:
            actions, images = self._token_log.actions(
                tokens,
                result["action_ranges"],
                owner=episode,
                since=episode.since,
                temperatures=temperatures,
                row=turns.prompt.images,
            )
        outcome = None if result.get("reward") is None else from_openrlhf(result, "reward")
        if turns.prompt.images and actions and not images:
            raise UnusableError(
                "The row has images, and the agent gave the policy none. Take images= in execute(), and pass "
                "multi_modal_data={'image': images} to generate()."
            )
        if not actions:
            why = "The agent never called the policy."
            if turns.taken or result.get("truncated"):
                why = "Its action_ranges are empty. If the first observation left no room, raise --data.max_len."
            raise UnusableError(nothing_generated(why))
        sequence = PlayedSequence(tokens, actions, bool(result.get("truncated")), images=images)
        return assemble(turns, [sequence], outcome, self._tokenizer)


@contextlib.contextmanager
def _as_agents_fault() -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UnusableError(f"The agent's images or their tokens cannot be used: {error}") from None
