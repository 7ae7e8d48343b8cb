"""Multi-turn agents: token in and token out, with the environment's tokens masked."""

from async_rlhf.environments.agents.episode import Agent, Episode
from async_rlhf.environments.agents.runner import AgentRunner, open_agent
from async_rlhf.environments.agents.turns import EpisodeOver, Generate

__all__ = ["Agent", "AgentRunner", "Episode", "EpisodeOver", "Generate", "open_agent"]
