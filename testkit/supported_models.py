"""The supported models. The tests run each of them, and docs/reference/models.md lists them."""

from typing import NamedTuple


class Support(NamedTuple):
    family: str
    batches: bool = True  # the transformers engine decodes all prompts at once


SUPPORTED = {
    "llama": Support("Llama 3"),
    "llama4": Support("Llama 4", batches=False),
    "qwen2": Support("Qwen 2 and 2.5"),
    "qwen2_moe": Support("Qwen 2 and 2.5"),
    "qwen3": Support("Qwen 3"),
    "qwen3_moe": Support("Qwen 3"),
    "qwen3_next": Support("Qwen3-Next", batches=False),
    "qwen3_5": Support("Qwen 3.5", batches=False),
    "qwen3_5_moe": Support("Qwen 3.5", batches=False),
    "gemma3_text": Support("Gemma 3"),
    "gemma3": Support("Gemma 3"),
    "gemma4_text": Support("Gemma 4"),
    "gemma4": Support("Gemma 4"),
    "mistral": Support("Mistral"),
    "ministral3": Support("Mistral 3"),
    "mistral3": Support("Mistral 3"),
    "gpt_oss": Support("gpt-oss"),
    "deepseek_v3": Support("DeepSeek-V3"),
    "glm4": Support("GLM-4"),
    "glm4_moe": Support("GLM-4"),
}
