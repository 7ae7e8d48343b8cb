"""A stand-in for users: it asks a live server to finish film reviews, and a sentiment classifier gives the thumbs.

    async-rlhf serve --recipe sentiment-live
    python scripts/examples/rate_reviews.py    # in another terminal, with the same ASYNC_RLHF_API_KEY

Half of the replies are rated, 0 or 1, out of order and up to 10 s late.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
from collections.abc import AsyncIterator, Callable, Sequence
from importlib import resources
from statistics import fmean

import aiohttp
import transformers

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RATINGS = 32  # in a round, which is a step's worth
LATEST = 10.0  # seconds


def openings() -> list[str]:
    lines = (resources.files("async_rlhf") / "recipes/data/review-openings.jsonl").read_text().splitlines()
    return [json.loads(line)["input"] for line in lines]


def load_classifier() -> Callable[[list[str]], list[float]]:
    """It gives each text's probability of being positive."""
    classify = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")
    return lambda texts: [
        each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in classify(texts, batch_size=16)
    ]


async def post(http: aiohttp.ClientSession, path: str, **body: object) -> dict:
    async with http.post(path, json=body) as response:
        if not response.ok:
            raise SystemExit(f"{path} gave {response.status}: {await response.text()}")
        return await response.json()


async def rounds(
    address: str, key: str, prompts: Sequence[str], positive: Callable[[list[str]], list[float]]
) -> AsyncIterator[list[tuple[str, float]]]:
    """Gives each round's reviews with their scores, once its thumbs are in."""
    rng, asked = random.Random(0), itertools.cycle(prompts)
    async with aiohttp.ClientSession(address, headers={"authorization": f"Bearer {key}"}) as http:

        async def rate(reply: dict, score: float) -> None:
            await asyncio.sleep(rng.uniform(0, LATEST))
            await post(http, "/v1/feedback", id=reply["id"], reward=round(score))

        while True:
            own = list(itertools.islice(asked, 2 * RATINGS))
            replies = await asyncio.gather(*(post(http, "/v1/completions", prompt=prompt) for prompt in own))
            texts = [prompt + reply["choices"][0]["text"] for prompt, reply in zip(own, replies, strict=True)]
            scores = await asyncio.to_thread(positive, texts)
            await asyncio.gather(*(rate(replies[n], scores[n]) for n in rng.sample(range(len(own)), RATINGS)))
            yield list(zip(texts, scores, strict=True))


async def main(address: str, count: int) -> None:
    traffic = rounds(address, os.environ.get("ASYNC_RLHF_API_KEY", ""), openings(), load_classifier())
    for number in range(1, count + 1):
        reviews = await anext(traffic)
        print(
            f"round {number}: {fmean(score > 0.5 for _, score in reviews):.0%} positive. {reviews[0][0]!r}", flush=True
        )
    await traffic.aclose()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--address", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    asyncio.run(main(args.address, args.rounds))
