"""TRL's settings in versus_trl.py: how they are written, and which can be its fastest."""

from dataclasses import dataclass

PRECISIONS = {
    "fp32": "float32",
    "bf16": "bf16 products on float32 weights, as we compute",
    "bf16-weights": "no float32 weights, so that small updates are lost",
}
EXTRAS = {
    "vllm": "generate with vLLM, colocated",
    "continuous": "generate with transformers' continuous batching, which fails under bf16's autocast",
    "graphs": "with continuous, capture CUDA graphs",
    "static": "generate with a static cache",
    "compile": "torch.compile the model; TRL forbids that for generation",
    "heap": "on a CPU, have glibc keep freed memory, as it does for our workers",
    "tf32": "on a GPU, multiply float32 in TF32",
    "no-cudnn": "on a GPU, turn cuDNN's attention off, as we do",
}


@dataclass(frozen=True)
class Setting:
    """One way to run TRL, written as in `bf16+4+vllm`."""

    precision: str
    at_once: int  # samples, or DPO's pairs, in a forward pass
    extras: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text):
        match text.split("+"):
            case [precision, count, *extras] if (
                precision in PRECISIONS and count.isdecimal() and int(count) and set(extras) <= set(EXTRAS)
            ):
                return cls(precision, int(count), tuple(extras))
        raise ValueError(text)

    def __str__(self):
        return "+".join([self.precision, str(self.at_once), *self.extras])


YARDSTICK = "bf16+4"  # for memory, on a CPU
# By device and workload. docs/background/performance.md says what else was tried.
CONTENDERS = {
    "cpu": {
        "gsm8k": [YARDSTICK, "bf16+8+heap+vllm"],
        "sentiment": [YARDSTICK, "bf16+16+heap", "bf16+16+heap+vllm"],
        "large": [YARDSTICK],
        "sft": ["bf16+1+heap", "bf16+2+heap"],
        "dpo": ["bf16+1+heap"],
        "kto": ["bf16+2+heap"],
    },
    "cuda": {
        "gsm8k": ["bf16+16+no-cudnn"],
        "sentiment": ["bf16+32+no-cudnn"],
        "large": ["bf16+16+no-cudnn"],
        "sft": ["bf16+16", "bf16+16+no-cudnn"],
        "dpo": ["bf16+8", "bf16+8+no-cudnn"],
        "kto": ["bf16+8", "bf16+8+no-cudnn"],
    },
}
