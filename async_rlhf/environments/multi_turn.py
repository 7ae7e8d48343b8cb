"""The environment in which the user's agent talks to the policy. How an episode is played is in `agents/`."""

import contextlib
from dataclasses import replace

from async_rlhf.batch import PromptGroup
from async_rlhf.environments.agents import AgentRunner, open_agent
from async_rlhf.environments.agents.endings import AgentFailure
from async_rlhf.environments.agents.routing_log import RoutingLog
from async_rlhf.environments.agents.timing import EpisodeTimer
from async_rlhf.environments.base import FAILURE_REWARD, BaseEnvironment
from async_rlhf.environments.spec import EnvironmentSpec
from async_rlhf.roles.policy_roles import PolicyRoles
from async_rlhf.tasks import gather
from async_rlhf.types import Failure, Response, Reward


class AgentEnvironment(BaseEnvironment):
    """An environment whose responses are an agent's episodes. The agent may reward each one itself."""

    multi_turn = True
    own_graders = ("agent",)
    _agent: AgentRunner
    _slots: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()  # limits the episodes at once

    @staticmethod
    def accepts(spec: EnvironmentSpec) -> bool:
        return spec.has_agent

    async def open(self, stack: contextlib.AsyncExitStack, *, trains: bool) -> None:
        prompter = self._prompter
        opening = open_agent(self.config, prompter.tokenizer, prompter.max_len, self.spec.agent, prompter.images)
        self._agent = await stack.enter_async_context(opening)
        await super().open(stack, trains=trains)

    async def rollout(self, group: PromptGroup, policy: PolicyRoles, step: int, *, evaluating: bool) -> list[Failure]:
        sampling, tools = self.sampling(evaluating), policy.timeline.phases["tools"]

        async def play(index: int) -> list[Response] | Failure:
            async with self._slots:
                with policy.episode(step) as generate:
                    log = RoutingLog(generate)
                    with EpisodeTimer(log.generate, tools) as timer:
                        ending = await self._agent.run(group.prompt, index, sampling, timer.generate, evaluating)
            group.history = timer.history  # that of the episode that ends last
            if not isinstance(players := self._with_failure_reward(ending), Failure):
                await log.complete(players)
            return players

        episodes = await gather(*map(play, range(self.group_size(evaluating))))
        played = [episode for episode in episodes if not isinstance(episode, Failure)]
        responses = [
            replace(response, others=(), episode=number)
            for number, players in enumerate(played)
            for response in players
        ]
        tokens = await policy.store([response.trajectory for response in responses if response.trajectory])
        self._fill(group, [replace(response, trajectory=None) for response in responses], tokens)
        return [episode for episode in episodes if isinstance(episode, Failure)]

    def _with_failure_reward(self, ending: Response | Failure) -> list[Response] | Failure:
        """The response of each player. Those that an error has left without a reward get --agent.failure_reward."""
        reward = self.config.agent.failure_reward
        if isinstance(ending, AgentFailure) and reward is None:
            return Failure(f"{ending.cause}\nIf the policy's reply caused this, --agent.failure_reward can punish it.")
        if isinstance(ending, AgentFailure):
            # It is not known whose reply was at fault, so every player gets it.
            players = unrewarded = [ending.played, *ending.played.others]
        elif isinstance(ending, Failure):
            return ending
        else:  # an agent that runs out of room leaves the reward to the other graders, if there are any
            players, graded = [ending, *ending.others], self._graders or self.config.has_reward_model
            unrewarded = [each for each in players if ending.error and not (graded or each.outcomes)]
        if reward is not None:
            for response in unrewarded:
                response.outcomes = {FAILURE_REWARD: Reward(reward, reward)}
        return players
