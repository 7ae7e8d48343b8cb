"""Models with random weights in the shapes of real ones, and random text for them, so that nothing is downloaded."""

import numpy as np
import tokenizers
import torch
import transformers

SHAPE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# SmolLM2's, and Qwen2.5's.
SHAPES = {
    "tiny": (512, 64, 96, 2, 2, 1),
    "135M": (49152, 576, 1536, 30, 9, 3),
    "0.5B": (151936, 896, 4864, 24, 14, 2),
    "1.5B": (151936, 1536, 8960, 28, 12, 2),
}
END = "</s>"


def save_model(shapes, folder):
    """Its tokens are the words w2, w3 and so on."""
    sizes = dict(zip(SHAPE, SHAPES[shapes], strict=True))
    words = {"<pad>": 0, END: 1} | {f"w{number}": number for number in range(2, sizes["vocab_size"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token=END)
    tokenizer.save_pretrained(folder)
    settings = transformers.LlamaConfig(pad_token_id=0, eos_token_id=1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def random_texts(shapes, count, length, seed=0):
    """Each has `length` tokens."""
    rows = np.random.default_rng(seed).integers(2, SHAPES[shapes][0], (count, length))
    return [" ".join(f"w{number}" for number in row) for row in rows]
