"""What happens to one prompt: its responses are generated, or played by an agent, and judged."""

import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from async_rlhf.cluster.cluster import Backend
from async_rlhf.config import Config
from async_rlhf.driver.batch import Response, Rollout, responses_of
from async_rlhf.driver.generator import Generator
from async_rlhf.driver.inputs import Inputs
from async_rlhf.driver.protocol import Extent, Tokens
from async_rlhf.driver.role import ModelRole
from async_rlhf.errors import RewardError
from async_rlhf.rewards import FailureWatch, as_outcome, combine
from async_rlhf.rollout.engine import Request, Sampling
from async_rlhf.samples import Failure, Outcome, Sample, Verdict
from async_rlhf.tasks import gather

logger = logging.getLogger(__name__)

FEWEST_TO_RATE = 32  # a failure rate over fewer samples would stop a small run by chance


class Sampler:
    """Draws and judges groups of `count` responses."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        generator: Generator,
        backend: Backend,
        *,
        count: int,
        temperature: float,
        seed: int,
        prompts: int,
    ) -> None:
        """`prompts` is how many a step or an evaluation holds."""
        self.counts: Counter[str] = Counter()
        self.failures = FailureWatch(config.reward.max_failure_rate, max(prompts * count, FEWEST_TO_RATE))
        self._config = config
        self._inputs = inputs
        self._generator = generator
        self._backend = backend
        self._count = count
        self._seed = seed
        self._sampling = Sampling(config.rollout.max_new_tokens or inputs.max_len, temperature, config.rollout.top_p)

    async def generate(self, rollout: Rollout, step: int) -> None:
        if self._inputs.agent:
            await self._play(rollout, step)
            return
        prompt = rollout.prompt
        room = min(self._sampling.max_new_tokens, self._inputs.max_len - len(prompt.token_ids))
        seeds = tuple(prompt.seed(self._seed, index) for index in range(self._count))
        request = Request(prompt.token_ids, seeds, replace(self._sampling, max_new_tokens=room))
        drawn, rollout.tokens = await self._generator.draw(request, step)
        rollout.responses = [
            Response(Sample(prompt.text, d.text, prompt.label, prompt.columns, d.raw_text, d.truncated), d.extent)
            for d in drawn
        ]

    async def _play(self, rollout: Rollout, step: int) -> None:
        agent = self._inputs.agent
        assert agent
        complete = functools.partial(self._generator.complete, step=step)
        episodes = await gather(*(agent.run(rollout.prompt, i, self._sampling, complete) for i in range(self._count)))
        self.note([episode for episode in episodes if isinstance(episode, Failure)])
        played = [episode for episode in episodes if not isinstance(episode, Failure)]
        rollout.tokens = Tokens(await self._backend.store({0: [episode.trajectory for episode in played]}), 0)
        rollout.responses = [
            Response(e.sample, Extent.of(e.trajectory), {"agent": e.outcome} if e.outcome else {}) for e in played
        ]

    async def ask_sources(self, rollout: Rollout) -> None:
        """Ask the reward sources that need no device."""
        samples = [response.sample for response in rollout.responses]
        sources = self._inputs.sources if samples else []
        answers = await gather(*(source.judge(samples) for source in sources))
        for source, outcomes in zip(sources, answers, strict=True):
            for response, outcome in zip(rollout.responses, outcomes, strict=True):
                response.outcomes[source.name] = outcome

    async def ask_model(self, role: ModelRole, rollouts: Sequence[Rollout], step: int) -> list[bool]:
        """Ask the reward model. Returns, for each response, whether its text had to be cut."""
        results = await role.judge(rollouts, step)
        for key, _, response in responses_of(rollouts):
            response.outcomes["model"] = as_outcome(results[key][0])
        return [cut for _, cut in results.values()]

    def outcome(self, response: Response) -> Outcome:
        return self._combine(response.outcomes)

    def _combine(self, outcomes: Mapping[str, Outcome]) -> Outcome:
        return combine(outcomes, self._config.reward.weights)

    def note(self, outcomes: Sequence[Outcome]) -> None:
        """Count the failures, and stop the run if there are too many."""
        first = self.failures.first_cause is None
        self.counts["reward_failures"] += sum(isinstance(outcome, Failure) for outcome in outcomes)
        self.failures.record(outcomes)
        if first and self.failures.first_cause:
            logger.warning(
                "A sample got no reward and is left out. Later ones are counted.\n%s", self.failures.first_cause
            )


class TrainingSampler(Sampler):
    """Also decides which prompts are trained on."""

    def __init__(self, config: Config, inputs: Inputs, generator: Generator, backend: Backend) -> None:
        rollout = config.rollout
        self._prompts = min(rollout.batch_size, inputs.feed.size or rollout.batch_size)
        options = {"count": rollout.n_samples_per_prompt, "seed": config.train.seed, "prompts": self._prompts}
        super().__init__(config, inputs, generator, backend, temperature=rollout.temperature, **options)
        self._bad_rows = 0
        self._failed_in_a_row = 0
        self._rejected: list[float] = []  # the mean scores of the prompts filtered out since one passed

    def take_counts(self) -> dict[str, int]:
        """The failures and drops that have not been reported yet."""
        feed = self._inputs.feed
        self.counts["dropped/bad_row"] += feed.bad_rows - self._bad_rows
        counts, self.counts, self._bad_rows = +self.counts, Counter(), feed.bad_rows
        return counts

    async def judge(self, rollout: Rollout) -> bool:
        await self.ask_sources(rollout)
        # The reward model answers with the other models, maybe later, so it has no say here.
        unheard = {"model": Verdict(0.0, 0.0)} if self._config.has_reward_model else {}
        outcomes = [self._combine(response.outcomes | unheard) for response in rollout.responses]
        self.note(outcomes)
        scores = [outcome.score for outcome in outcomes if isinstance(outcome, Verdict)]
        if not scores:
            self.counts["dropped/failed"] += 1
            self._failed_in_a_row += 1
            return False
        self._failed_in_a_row = 0
        return not self._config.algo.dynamic_filtering_enable or self._passes(sum(scores) / len(scores))

    def _passes(self, score: float) -> bool:
        algo = self._config.algo
        low, high = algo.dynamic_filtering_range
        if low < score < high:
            self._rejected.clear()
            return True
        self.counts["dropped/filtered"] += 1
        self._rejected.append(score)
        if len(self._rejected) >= algo.dynamic_filtering_patience * self._config.rollout.batch_size:
            raise self._all_filtered()
        return False

    def explain_end(self, trained: bool) -> None:
        """The prompts have run out. Raise if that is because they could not be trained on."""
        if self._failed_in_a_row >= (self._prompts if trained else 1):
            raise RewardError(f"Every reward of a step failed. The first failure:\n{self.failures.first_cause}")
        if self._rejected and not trained:
            raise self._all_filtered()

    def _all_filtered(self) -> RewardError:
        low, high = self._config.algo.dynamic_filtering_range
        return RewardError(
            f"Dynamic filtering rejected {len(self._rejected)} prompts in a row. It keeps a prompt whose mean score is "
            f"strictly between {low:g} and {high:g}, and theirs were from {min(self._rejected):g} to "
            f"{max(self._rejected):g}. Check the reward, change --algo.dynamic_filtering_range, or raise "
            "--rollout.n_samples_per_prompt or --algo.dynamic_filtering_patience."
        )
