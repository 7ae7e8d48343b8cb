"""`async-rlhf export`: turn a run, a checkpoint or an adapter into a model that `from_pretrained` loads."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from async_rlhf.checkpoints.export import export_entries, has_weights
from async_rlhf.checkpoints.manifest import has_tensors
from async_rlhf.checkpoints.origin import with_bases
from async_rlhf.cli.parser import Parser
from async_rlhf.errors import OptionsError
from async_rlhf.run.folder.contents import RunFolder
from async_rlhf.run.folder.weights import SavedPolicy, find_weights
from async_rlhf.tracking.text import printable

_ADAPTER = "adapter_config.json"


def main(argv: Sequence[str]) -> int:
    arguments = _parser().read(argv)
    folder, out = arguments.folder.expanduser(), arguments.out.expanduser()
    found = find_weights(folder, arguments.base)
    saved, folder = (found, folder) if isinstance(found, SavedPolicy) else (None, found)
    if not saved and not has_weights(folder):
        raise OptionsError(
            f"{folder} {'holds no checkpoint, adapter or model' if folder.is_dir() else 'is no folder'}. "
            "Name a run's --ckpt.output_dir, one of its checkpoints, or an adapter."
        )
    if arguments.base and not (saved or (folder / _ADAPTER).is_file()):
        raise OptionsError(f"--base is for checkpoints and adapters, and {folder} holds a whole model. Leave it out.")
    originals = [saved.base] if saved else filter(None, (str(folder), arguments.base))
    if any(out.resolve() in with_bases(original) for original in originals):
        raise OptionsError(f"{out} holds the model that this export is made from. Choose another folder.")
    if has_tensors(out):
        raise OptionsError(f"{out} is a checkpoint. Choose another folder.")
    if (taken := export_entries(out)) and not arguments.overwrite:
        raise OptionsError(
            f"{out} holds a model already ({taken[0].name}). Choose another folder, or add --overwrite to replace it."
        )
    other = RunFolder(out)
    if other.has_run and not (arguments.overwrite or (saved and saved.origin.run == other.run_id)):
        raise OptionsError(f"{out} is another run's folder. Choose another, or add --overwrite.")

    from async_rlhf.run.conversion import convert  # slow to import, so slips are reported first

    with _rebased(folder, arguments.base) if arguments.base and not saved else nullcontext(str(folder)) as model:
        convert(saved or model, out, arguments.dtype)
    print(printable(f"Exported {saved or folder}. The model is in {out}"))
    return 0


@contextmanager
def _rebased(adapter: Path, base: str) -> Iterator[str]:
    """Give a temporary folder with links to the adapter's files, and a config that names another base."""
    try:
        settings = json.loads((adapter / _ADAPTER).read_bytes()) | {"base_model_name_or_path": base, "revision": None}
    except (ValueError, TypeError) as error:
        raise OptionsError(f"{adapter / _ADAPTER} is no JSON object. Copy the adapter again.") from error
    with tempfile.TemporaryDirectory(suffix=f"-{adapter.name}") as folder:
        Path(folder, _ADAPTER).write_text(json.dumps(settings))
        for file in adapter.iterdir():
            if file.name != _ADAPTER:
                Path(folder, file.name).symlink_to(file.absolute())
        yield folder


def _parser() -> Parser:
    parser = Parser("export")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"))
    parser.add_argument("--base")
    parser.add_argument("--overwrite", action="store_true")
    return parser
