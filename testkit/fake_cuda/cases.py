"""Describe runs, and simulate them in a process that has fake CUDA. Importing this does not import torch."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from safetensors.numpy import save_file

from async_rlhf.config import Config
from async_rlhf.config.recipes import read_recipe
from async_rlhf.placement.machine import Machine
from testkit import tiny

ROOT = Path(__file__).parents[2]
H100 = 81_559 << 20  # what nvidia-smi reports of an 80 GB card


@dataclass(frozen=True)
class Case:
    model: dict  # its config.json, which also serves for a reward model
    options: dict = field(default_factory=dict)
    recipe: str | None = None
    nodes: int = 1  # of 8 GPUs
    fault: str | None = None  # a name in faults.py
    load: int = 1  # with split experts, how many times its share of the tokens the GPU gets
    pooled: bool = False  # a pool's calls are made, and not a run's step

    @property
    def machine(self):
        return Machine((8,) * self.nodes, cores=64, gpu_memory=H100, memory=2 << 40)

    def config(self, folder):
        """The run's options, with models in `folder` that have no weights."""
        options = (read_recipe(self.recipe) if self.recipe else {}) | {"cluster.device": "cuda"} | self.options
        models = {"actor": {}}
        if options.get("reward.model_name_or_path"):
            models["reward"] = {"architectures": ["RewardModel"], "value_head_prefix": "score"}
        for role, extra in models.items():
            path = Path(folder, role)
            path.mkdir(parents=True, exist_ok=True)
            (path / "config.json").write_text(json.dumps(self.model | extra))
            save_file({}, path / "model.safetensors")
            options[f"{role}.model_name_or_path"] = str(path)
        Path(folder, "checkpoints").mkdir(exist_ok=True)
        Path(folder, "run.yaml").touch()
        return Config(**options | {"ckpt.output_dir": str(folder)})


class Results(dict):
    """By name: each case's calls, as `step.simulate` gives them, or the text of its error."""

    def of(self, name):
        if isinstance(self[name], str):
            raise RuntimeError(self[name])
        return self[name]


def simulate(cases, folder):
    folder, torch = Path(folder), Path(find_spec("torch").origin).parent
    guard, libraries = folder / "guard.so", torch / "lib"
    if not guard.exists():
        source = Path(__file__).with_name("guard.cpp")
        compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch / 'include'}", source, "-o", guard]
        subprocess.run([*compiler, f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10"], check=True)
    (folder / "cases.json").write_text(json.dumps({name: vars(case) for name, case in cases.items()}))
    environment = os.environ | {"LD_PRELOAD": str(guard), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", __name__, folder], cwd=ROOT, env=environment, check=True)
    return Results(json.loads((folder / "results.json").read_text()))


def main(folder):
    import functools
    import gc
    import tempfile
    import traceback

    from testkit.fake_cuda import faults, pool, step

    gc.freeze()  # the imports' objects would slow each collection
    results = {}
    for name, fields in json.loads((folder / "cases.json").read_text()).items():
        case = Case(**fields)
        with tempfile.TemporaryDirectory() as run:
            config = case.config(run)
            for path in filter(None, (config.actor.model_name_or_path, config.reward.model_name_or_path)):
                tiny.make_tokenizer().save_pretrained(path)
            fault = [getattr(faults, case.fault)] if case.fault else []
            try:
                simulate = pool.simulate if case.pooled else functools.partial(step.simulate, load=case.load)
                results[name] = simulate(config, case.machine, *fault)
            except Exception:
                results[name] = traceback.format_exc()
        gc.collect()
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
