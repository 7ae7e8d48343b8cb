"""What happens to one prompt in its environment: responses are generated, or played by an agent, and rewarded."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from async_rlhf.batch import PromptGroup, Response
from async_rlhf.cluster.cluster import Backend
from async_rlhf.config import Config
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.environments.agents import AgentRunner, Played
from async_rlhf.environments.rewards import FailureWatch, combine
from async_rlhf.inputs.prompts import OpenEnvironment, PromptInputs
from async_rlhf.roles.engine_pool import EnginePool
from async_rlhf.tasks import gather
from async_rlhf.text.chat_template import plain_messages
from async_rlhf.types import Failure, Outcome, Reward, Sample
from async_rlhf.worker.images import sharing_images
from async_rlhf.worker.messages import TrajectoryRef, TrajectoryStats

logger = logging.getLogger(__name__)

FEWEST_TO_RATE = 32  # a failure rate over fewer samples would stop a small run by chance


class Sampler:
    """Samples and rewards groups of responses, for training or for an evaluation."""

    def __init__(
        self,
        config: Config,
        inputs: PromptInputs,
        generator: EnginePool,
        backend: Backend,
        prompts: Mapping[str, float],
        *,
        evaluating: bool,
        averaged: bool = False,
    ) -> None:
        """`prompts` is how many of each environment a step or the evaluation holds.

        With `averaged`, the responses come from the moving average of the actor's weights.
        """
        options = config.eval if evaluating else config.rollout
        self.counts: Counter[str] = Counter()  # failures and drops, by the name of their metric
        self.first_failure: str | None = None
        self._config = config
        self._inputs = inputs
        self._generator = generator
        self._backend = backend
        self._evaluating = evaluating
        self._averaged = averaged
        self._count = options.n_samples_per_prompt
        longest = config.rollout.max_new_tokens or inputs.max_len
        self._sampling = Sampling(longest, options.temperature, config.rollout.top_p)
        # One for each, or a small environment could fail altogether and stay below the limit.
        self._failures = {
            name: FailureWatch(
                inputs.environments[name].spec.config.reward.max_failure_rate,
                max(round(number * self._count), FEWEST_TO_RATE),
            )
            for name, number in prompts.items()
        }

    async def generate(self, group: PromptGroup, step: int) -> None:
        environment, prompt = self._environment(group), group.prompt
        group.uses_reward_model = environment.spec.config.has_reward_model
        if environment.agent:
            await self._play(environment.agent, group, step)
            return
        room = min(self._sampling.max_new_tokens, self._inputs.max_len - len(prompt.token_ids))
        seeds = tuple(prompt.seed(self._config.train.seed, index) for index in range(self._count))
        request = Request(prompt.token_ids, seeds, replace(self._sampling, max_new_tokens=room), images=prompt.images)
        replies, group.tokens = await self._generator.sample(request, step, averaged=self._averaged)
        for reply in replies:
            sample = Sample(
                prompt.text,
                reply.text,
                prompt.label,
                prompt.columns,
                reply.raw_text,
                reply.truncated,
                messages=plain_messages(prompt.chat),  # a copy each, since a reward may append the reply to it
                prompt_ids=prompt.token_ids,
                response_ids=reply.token_ids,
                evaluating=self._evaluating,
                environment=prompt.environment or None,
            )
            group.responses.append(Response(sample, reply.stats))

    async def _play(self, agent: AgentRunner, group: PromptGroup, step: int) -> None:
        async def play(index: int) -> Played | Failure:
            with self._generator.episode(step, averaged=self._averaged) as generate:
                return await agent.run(group.prompt, index, self._sampling, generate, self._evaluating)

        episodes = await gather(*map(play, range(self._count)))
        self.note(group, [episode for episode in episodes if isinstance(episode, Failure)])
        played = [episode for episode in episodes if not isinstance(episode, Failure)]
        trajectories = sharing_images([episode.trajectory for episode in played])
        group.tokens = TrajectoryRef(await self._backend.store({0: trajectories}), 0)
        for episode in played:
            sample = replace(episode.sample, evaluating=True) if self._evaluating else episode.sample
            outcomes = {"agent": episode.outcome} if episode.outcome else {}
            stats = TrajectoryStats.of(episode.trajectory)
            response = Response(sample, stats, outcomes, chat=episode.chat, greedy_turns=episode.greedy_turns)
            group.responses.append(response)

    async def ask_sources(self, group: PromptGroup) -> None:
        """Ask the reward sources that need no device. Each gets the whole group."""
        samples = [response.sample for response in group.responses]
        sources = self._environment(group).sources if samples else []
        answers = await gather(*(source.compute_rewards(samples) for source in sources))
        for source, outcomes in zip(sources, answers, strict=True):
            for response, outcome in zip(group.responses, outcomes, strict=True):
                response.outcomes[source.name] = outcome

    def combine(self, group: PromptGroup, outcomes: Mapping[str, Outcome]) -> Outcome:
        """A sample's reward, from those of its sources. It is 0 where the algorithm learns without one."""
        spec = self._environment(group).spec
        if not outcomes and (spec.config.algo.advantage.estimator == "none" or not spec.has_reward):
            return Reward(0.0, 0.0)
        if not outcomes and spec.config.teacher.model_name_or_path:
            return Failure(
                "The agent returned no reward. To learn from the teacher alone, set --algo.advantage.estimator none."
            )
        return combine(outcomes, spec.config.reward.weights)

    def note(self, group: PromptGroup, outcomes: Sequence[Outcome]) -> None:
        """Count the failures, and stop the run if there are too many."""
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        self.count(group, "reward_failures", len(failures))
        with self._environment(group).spec.named_in_errors():
            self._failures[group.prompt.environment].record(outcomes)
        if failures and self.first_failure is None:
            self.first_failure = failures[0].cause
            fate = "counts as unsolved" if self._evaluating else "is left out"
            logger.warning("A sample got no reward and %s. Later ones are counted.\n%s", fate, self.first_failure)

    def count(self, group: PromptGroup, metric: str, number: int = 1) -> None:
        self.counts[metric] += number
        if name := group.prompt.environment:
            self.counts[f"env/{name}/{metric}"] += number

    def _environment(self, group: PromptGroup) -> OpenEnvironment:
        return self._inputs.environments[group.prompt.environment]
