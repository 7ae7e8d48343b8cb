"""Turns files, data sets and Python rows into tokenised prompts and examples."""

from async_rlhf.data.encoder import PromptEncoder
from async_rlhf.data.feed import PromptFeed, SetFeed
from async_rlhf.data.loading import check_files, count_prompts, load_prompts
from async_rlhf.data.prompt_set import PromptSet
from async_rlhf.data.stream import StreamFeed

__all__ = [
    "PromptEncoder",
    "PromptFeed",
    "PromptSet",
    "SetFeed",
    "StreamFeed",
    "check_files",
    "count_prompts",
    "load_prompts",
]
