"""Tiny vision models with real processors, pictures for them, and their own forward to compare with."""

import base64
import copy
import hashlib
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image

from async_rlhf.types import Image
from testkit import tiny
from testkit.architectures import ARCHITECTURES, DENSE, TOWER

VOCABULARY = 128
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IDS = {"image_token_id": 64, "video_token_id": 65, "vision_start_token_id": 66, "vision_end_token_id": 67}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "size": {"shortest_edge": 3136, "longest_edge": 12544}}
QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]

# By model type: its config, its special tokens, what its template writes for an image, and its two processor files.
MODELS = {
    "idefics3": (
        {
            "text_config": DENSE | {"model_type": "llama"},
            "vision_config": TOWER | {"image_size": 56},
            "image_token_id": 64,
            "pad_token_id": tiny.PAD,
        },
        SMOL_TOKENS,
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}},
        {"image_seq_len": 4},
    ),
    "qwen2_5_vl": (
        {
            "text_config": DENSE | {"rope_parameters": MROPE},
            "vision_config": QWEN_TOWER | {"fullatt_block_indexes": [1]},
        }
        | QWEN_IDS,
        QWEN_TOKENS,
        QWEN_MARK,
        QWEN_PIXELS,
        {},
    ),
    "qwen3_vl": (
        {
            "text_config": DENSE | {"rope_parameters": MROPE | {"mrope_interleaved": True}},
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        }
        | QWEN_IDS,
        QWEN_TOKENS,
        QWEN_MARK,
        QWEN_PIXELS | {"patch_size": 16},
        {},
    ),
    "qwen3_5": (ARCHITECTURES["qwen3_5"] | QWEN_IDS, QWEN_TOKENS, QWEN_MARK, QWEN_PIXELS | {"patch_size": 16}, {}),
    "gemma3": (
        ARCHITECTURES["gemma3"] | {"image_token_index": 64, "boi_token_index": 65, "eoi_token_index": 66},
        GEMMA_TOKENS,
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}},
        {"image_seq_length": 4},
    ),
    "gemma4": (
        ARCHITECTURES["gemma4"]
        | {"image_token_id": 64, "video_token_id": 70, "audio_token_id": 67}
        | {"vision_config": ARCHITECTURES["gemma4"]["vision_config"] | {"position_embedding_size": 128}},
        GEMMA_TOKENS
        | {"audio_token": "<audio>", "boa_token": "<start_of_audio>", "eoa_token": "<end_of_audio>"}
        | {"video_token": "<|video|>"},
        "<image_soft_token>",
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 14, "max_soft_tokens": 70},
        {},
    ),
}


def save(folder, kind, seed=0):
    """Write a model of this type with its tokenizer and its processor, and return the folder's path."""
    import torch
    import transformers

    settings, tokens, mark, pixels, processor = copy.deepcopy(MODELS[kind])
    settings["text_config"] |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512}
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts at zero, which would make all images alike
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)

    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(tokens.values() if isinstance(tokens, dict) else tokens), special_tokens=True)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{{{ '{mark}' if p.type == 'image' else p.text }}}}{{% endfor %}}{{% endif %}}{{{{ '' }}}}",
    )
    tokenizer.save_pretrained(folder)
    if isinstance(tokens, dict):
        file = Path(folder, "tokenizer_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | tokens))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(pixels))
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    return str(folder)


def picture(seed=0, size=(96, 64)):
    """Coloured tiles."""
    tiles = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return PIL.Image.fromarray(tiles).resize(size, PIL.Image.Resampling.NEAREST)


def png(seed=0, size=(96, 64)):
    picture(seed, size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(seed=0, size=(96, 64)):
    return f"data:image/png;base64,{base64.b64encode(png(seed, size)).decode()}"


def image(seed=0, size=(96, 64)):
    file = png(seed, size)
    return Image(hashlib.blake2b(file, digest_size=16).digest(), size, file)


def own_model(path):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager").eval()


def own_inputs(processor, text, images):
    """What transformers' processor, which an `ImageProcessor` wraps, makes of a whole text and its images."""
    pictures = [[PIL.Image.open(io.BytesIO(each.file)) for each in images]] if images else None
    return processor._processor(
        text=[text], images=pictures, add_special_tokens=False, return_tensors="pt", **processor.arguments
    )


def own_log_probs(model, processor, ids, images, temperature=1.0):
    """The log-prob of each token after the first, by the model's own forward. `images` are placed in `ids`."""
    import torch

    tokens = torch.tensor(np.asarray(ids)).long()[None]
    inputs = (
        dict(own_inputs(processor, processor.mark * len(images), [each.image for each in images])) if images else {}
    )
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = (tokens == processor.placeholder).long()
    inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    logits = model(**inputs, use_cache=False).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]


def encode(processor, text, images):
    """The tokens of a text that has the processor's mark for each image, and where the images lie. No BOS is added."""
    ids = processor._tokenizer(processor.expand(text, images), add_special_tokens=False, verbose=False)["input_ids"]
    return np.array(ids, np.int32), processor.locate(ids, images)
