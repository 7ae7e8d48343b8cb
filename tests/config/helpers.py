import json
import shlex

from async_rlhf.config import Config

GPU_80_GB = 80 * 10**9


def parse(flags=""):
    return Config.from_args(["--actor.model_name_or_path", "policy", *shlex.split(flags)])


def model_folder(folder, sizes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(sizes))
    return str(folder)
