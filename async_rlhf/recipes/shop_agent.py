"""A shop's assistant on the OpenAI Agents SDK. Only the client's address and key come from the trainer.

It is rewarded for answering a customer with the right number, which only the right call of the right tool gives.
"""

import random
import re
from typing import Any

import openai
from agents import Agent, AgentsException, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)  # or the SDK sends its traces to OpenAI


def look_up(item: str) -> dict[str, int]:
    """Stands in for the shop's database, with made-up numbers that cannot be guessed."""
    return dict(zip(("price", "stock", "aisle", "weight"), random.Random(item).sample(range(10, 100), 4), strict=True))


@function_tool
def price(item: str) -> int:
    """What the item costs."""
    return look_up(item)["price"]


@function_tool
def stock(item: str) -> int:
    """How many of the item are left."""
    return look_up(item)["stock"]


@function_tool
def aisle(item: str) -> int:
    """Where the item is."""
    return look_up(item)["aisle"]


@function_tool
def weight(item: str) -> int:
    """How heavy the item is."""
    return look_up(item)["weight"]


async def agent(episode: Any) -> float:
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        model = OpenAIChatCompletionsModel("policy", client)
        assistant = Agent("shop assistant", model=model, tools=[price, stock, aisle, weight])
        try:
            result = await Runner.run(assistant, episode.messages, max_turns=2)
        except AgentsException:  # the policy called a tool that does not exist, or never answered
            return 0.0
    return float(re.findall(r"\d+", result.final_output) == [str(episode.label)])
