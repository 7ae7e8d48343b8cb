"""The built-in questions by which a version is checked for a collapse."""

import contextlib

from async_rlhf.errors import DataError
from async_rlhf.serving.prompter import Prompter
from async_rlhf.serving.query import Query
from async_rlhf.types import Chat

# A chat model ends its answers to these soon, so one that cannot end shows in a few tokens.
QUESTIONS = (
    "Just say yes.",
    "Say only: hello",
    "Reply with one word: red or blue?",
    "Translate to French: thank you",
    "Fix the spelling: I lik cats.",
    "Capital of Japan, in one word?",
    "Repeat this: the sky is blue.",
    "Thanks, bye!",
)
# For a model that continues text. It may rightly add nothing to a whole sentence, but not to these.
OPENINGS = (
    "The weather today is",
    "Last year we went to",
    "The best thing about",
    "She opened the door and",
    "In the morning, the",
    "My favourite food is",
    "The report says that",
    "To make tea, you need",
)


def encode_questions(prompter: Prompter) -> list[list[int]]:
    """The questions' token ids, encoded as a caller's prompts would be. Blocking."""
    chats = prompter.encoder.chats_are_plain or prompter.tokenizer.chat_template
    prompts = []
    for text in QUESTIONS if chats else OPENINGS:
        with contextlib.suppress(DataError):  # it does not fit, or the template wants more than a user's message
            ids, _ = prompter.tokens(Query(Chat([{"role": "user", "content": text}]) if chats else text))
            prompts.append(ids.tolist())
    return prompts
