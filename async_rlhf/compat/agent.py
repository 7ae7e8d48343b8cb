"""The base classes of OpenRLHF's agent files."""

import copy
from abc import ABC, abstractmethod
from typing import Any

from async_rlhf.environments.agents.turns import EpisodeOver
from async_rlhf.environments.rewards.outcomes import UnusableError, as_number


class AgentExecutorBase(ABC):
    """The base class of an executor, which plays whole episodes. Each process has one instance."""

    @abstractmethod
    async def execute(
        self, prompt: str, label: Any, sampling_params: Any, max_length: int, hf_tokenizer: Any, llm_engine: Any
    ) -> dict[str, Any]: ...


class AgentInstanceBase(ABC):
    """The base class of one episode's environment, with `reset` and `step`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # noqa: B027 (subclasses pass their arguments up)
        pass

    async def reset(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return states

    @abstractmethod
    async def step(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]: ...


class MultiTurnAgentExecutor(AgentExecutorBase):
    """An executor in which the policy and a fresh environment alternate, until that is done or a limit is reached."""

    def __init__(self, agent_instance_cls: type[AgentInstanceBase]) -> None:
        self.agent_instance_cls = agent_instance_cls

    async def execute(
        self,
        prompt: str,
        label: Any,
        sampling_params: Any,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: Any,
        images: Any = None,
    ) -> dict[str, Any]:
        environment = self.agent_instance_cls()
        start = await environment.reset({"observation": prompt, "label": label})
        _require(start, "reset", "observation")
        transcript, tokens, shown = await llm_engine.encode_prompt(start["observation"], images)
        params = copy.deepcopy(sampling_params)
        log_probs = [0.0] * len(tokens)
        ranges = []
        reward = 0.0
        step: dict[str, Any] = {}
        truncated = False
        while not step.get("done"):
            params.max_tokens = max_length - len(tokens)
            try:
                (reply,) = (await llm_engine.generate(tokens, params, {"image": shown} if shown else None)).outputs
            except EpisodeOver:
                truncated = True
                break
            truncated = reply.finish_reason == "length"
            step = await environment.step(
                {"observation_text": transcript, "action_text": reply.text, "label": label, "sampling_params": params}
            )
            _require(step, "step", "rewards", "environment_feedback", "done")
            reward += as_number(step["rewards"], "The 'rewards' of the agent's step()")
            feedback = step["environment_feedback"] or ""
            new_images = await llm_engine.read_images(step.get("environment_images"))
            feedback_ids = (
                llm_engine.encode(feedback, new_images)
                if new_images
                else hf_tokenizer.encode(feedback, add_special_tokens=False)
            )
            shown = [*shown, *new_images]
            ranges.append((len(tokens), len(tokens) + len(reply.token_ids)))
            tokens = [*tokens, *reply.token_ids, *feedback_ids]
            log_probs += [entry[token].logprob for token, entry in zip(reply.token_ids, reply.logprobs, strict=True)]
            log_probs += [0.0] * len(feedback_ids)
            transcript += reply.text + feedback
            params = copy.deepcopy(step.get("sampling_params") or params)
        return {
            "prompt": prompt,
            "label": label,
            "observation_tokens": tokens,
            "action_ranges": ranges,
            "rollout_log_probs": log_probs,
            "reward": reward,
            "scores": step.get("scores", reward),
            "extra_logs": step.get("extra_logs", {}),
            "truncated": truncated,
        }


def _require(result: object, method: str, *keys: str) -> None:
    if not isinstance(result, dict) or not all(key in result for key in keys):
        found = f"the keys {list(result)}" if isinstance(result, dict) else f"a {type(result).__name__}"
        raise UnusableError(f"The agent's {method}() must return a dict with {list(keys)}, but returned {found}.")
