"""`BaseEnvironment`: one task of a run, with its prompts and graders loaded. It turns a prompt into rewarded responses.

    failures = await environment.rollout(group, policy, step)  # the policy responds to the group's prompt
    await environment.grade(group, policy.timeline)            # each grader judges the responses
    outcome = environment.reward_of(response.outcomes)         # their weighted sum

A subclass says how the responses come about. `registry.py` lists the subclasses.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from async_rlhf.batch import PromptGroup
from async_rlhf.cluster.timeline import Timeline
from async_rlhf.data import PromptSet, load_prompts
from async_rlhf.data.lengths import longest_prompt
from async_rlhf.engines.engine import Sampling
from async_rlhf.environments.rewards import Grader, check_weights, combine
from async_rlhf.environments.spec import EnvironmentSpec
from async_rlhf.errors import OptionsError
from async_rlhf.roles.policy_roles import PolicyRoles
from async_rlhf.serving.prompter import Prompter
from async_rlhf.tasks import acquire, gather, in_thread
from async_rlhf.types import Failure, Outcome, Response, Reward, Sample
from async_rlhf.worker.messages import TrajectoryRef

FAILURE_REWARD = "failure reward"  # names the outcome of an agent that raised, in which no grader has a say


class BaseEnvironment(ABC):
    """One task of a run: its prompts, its graders and its options, and the way in which the policy responds."""

    multi_turn: ClassVar[bool] = False  # its prompts leave room for later turns, and a step's metrics count them
    own_graders: ClassVar[tuple[str, ...]] = ()  # the names of rewards that `rollout` itself gives, such as "agent"

    def __init__(self, spec: EnvironmentSpec, graders: Sequence[Grader], prompter: Prompter) -> None:
        self.spec = spec
        self.config = spec.config
        self.prompts: PromptSet | None = None  # None for a stream, and if it is only evaluated
        self.eval_set: PromptSet | None = None
        self.graders_id = ""  # as they were when it was opened; only for evaluations
        self._graders = graders
        self._prompter = prompter

    @staticmethod
    @abstractmethod
    def accepts(spec: EnvironmentSpec) -> bool:
        """Whether this class runs the environment that the user has described."""

    @staticmethod  # noqa: B027
    def check(spec: EnvironmentSpec) -> None:
        """Refuse a description that cannot work, before any model is loaded. Blocking."""

    @abstractmethod
    async def rollout(self, group: PromptGroup, policy: PolicyRoles, step: int, *, evaluating: bool) -> list[Failure]:
        """Fill the group with the policy's responses to its prompt. Returns a failure for each that is missing."""

    async def open(self, stack: contextlib.AsyncExitStack, *, trains: bool) -> None:
        """Load the prompts. Without `trains`, only those to evaluate on."""
        spec, config = self.spec, self.config
        names = [grader.name for grader in self._graders] + ["model"] * config.has_reward_model
        check_weights(config.reward.weights, [*names, *self.own_graders])
        if trains and spec.weight and spec.has_prompts and not isinstance(spec.prompts, AsyncIterable):
            self.prompts = await acquire(stack, partial(self.load, spec.prompts, evaluation=False), PromptSet.close)
            await in_thread(self._require_labels, self.prompts)
        if spec.has_eval_prompts and not config.eval.never:
            load = partial(self.load, spec.eval_prompts, evaluation=True)
            self.eval_set = await acquire(stack, load, PromptSet.close)
            await in_thread(self._require_labels, self.eval_set)
            self.graders_id = await in_thread(spec.graders_id)

    def load(self, rows: Any, *, evaluation: bool) -> PromptSet:
        """Read and tokenise these rows or, if they are None, the data set that the options name. Blocking."""
        prompter = self._prompter
        return load_prompts(
            self.config,
            prompter.tokenizer,
            self.longest_prompt,
            rows,
            evaluation=evaluation,
            environment=bool(self.spec.name),
            agent=self.multi_turn,
            images=prompter.images,
            limits=prompter.encoder.limits,
        )

    @property
    def longest_prompt(self) -> int:
        return longest_prompt(self.config, self._prompter.max_len, agent=self.multi_turn)

    def group_size(self, evaluating: bool) -> int:
        """The responses to each prompt."""
        return (self.config.eval if evaluating else self.config.rollout).n_samples_per_prompt

    def sampling(self, evaluating: bool) -> Sampling:
        usual = Sampling.of(self.config.rollout, self._prompter.max_len)
        if evaluating:
            return replace(usual, temperature=self.config.eval.temperature)
        likeliest = self.config.algo.score_centering
        return replace(usual, trained=True, top_log_probs=likeliest, routed=self.config.replays_routing)

    async def grade(self, group: PromptGroup, timeline: Timeline) -> None:
        """Have each grader judge the whole group, or each player's part of it.

        The reward model needs devices, so it scores with the other roles.
        """
        began, before = time.monotonic(), group.history

        async def ask(grader: Grader, samples: Sequence[Sample]) -> list[Outcome]:
            with timeline.phases[part := f"reward/{grader.name}"]:
                outcomes = await grader.compute_rewards(samples)
            # The graders work side by side, so only the last to answer has kept the group waiting.
            group.history = before | {part: [(began, time.monotonic())]}
            return outcomes

        async def judge(responses: Sequence[Response]) -> None:
            samples = [response.sample for response in responses]
            answers = await gather(*(ask(grader, samples) for grader in self._graders))
            for grader, outcomes in zip(self._graders, answers, strict=True):
                for response, outcome in zip(responses, outcomes, strict=True):
                    response.outcomes[grader.name] = outcome

        parts = ([group.responses[index] for index in own] for own in group.by_player().values())
        to_judge = ([each for each in part if FAILURE_REWARD not in each.outcomes] for part in parts)
        await gather(*map(judge, filter(None, to_judge)))

    def reward_of(self, outcomes: Mapping[str, Outcome]) -> Outcome:
        """A response's reward, from its graders' outcomes. It is 0 where the algorithm learns without one."""
        if FAILURE_REWARD in outcomes:
            return outcomes[FAILURE_REWARD]
        if not outcomes and (self.config.algo.advantage.estimator == "none" or not self.spec.has_reward):
            return Reward(0.0, 0.0)
        if not outcomes and self.config.teacher.model_name_or_path:
            return Failure(
                "The agent returned no reward. To learn from the teacher alone, set --algo.advantage.estimator none."
            )
        return combine(outcomes, self.config.reward.weights)

    def _fill(self, group: PromptGroup, responses: list[Response], tokens: TrajectoryRef) -> None:
        """Give the group what `rollout` has produced."""
        group.fill(responses, tokens)
        group.uses_reward_model = self.config.has_reward_model

    def _require_labels(self, prompts: PromptSet) -> None:
        reward = self.config.reward
        needed = reward.checker and reward.weights.get(reward.checker) != 0
        if needed and all(prompts[row].label is None for row in range(min(len(prompts), 1000))):
            where = "label_key in the entry's data section, or " if self.spec.name else ""
            raise OptionsError(
                "The maths checker needs labels, and the rows have none. "
                f"Name their column with {where}--data.label_key."
            )
