"""Finding the checkpoint and the tokens in a repository of icefall's, on Hugging Face or on disk.

Such a repository has `exp/pretrained.pt` or `exp/epoch-N.pt`, and `data/lang_*/`.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nunatak.errors import UserError
from nunatak.models.pretrained.hub_files import fetching, hub_name
from nunatak.text.tokenizer.pieces import BYTE_MODEL_NAME, MODEL_NAME

_TOKEN_FILES = (MODEL_NAME, BYTE_MODEL_NAME, "tokens.txt")


def _checkpoint_among(files: Sequence[str], source: str) -> str:
    """Prefer pretrained.pt, which is the average that its authors chose, to the last epoch."""
    exported = [name for name in files if re.fullmatch(r"(.*/)?pretrained[^/]*\.pt", name)]
    epochs = {
        name: int(match[2])
        for name in files
        if (match := re.fullmatch(r"(.*/)?epoch-(\d+)\.pt", name))
    }
    found = (
        [name for name in exported if Path(name).name == "pretrained.pt"]
        or exported
        or [name for name, number in epochs.items() if number == max(epochs.values())]
    )
    if len(found) != 1:
        has = (
            f"several checkpoints, {', '.join(found)}"
            if found
            else "no pretrained.pt or epoch-N.pt"
        )
        raise UserError(f"{source} has {has}. Give one file of a local copy, and --lang-dir.")
    return found[0]


def _tokens_among(files: Sequence[str], source: str) -> list[str]:
    paths = [Path(name) for name in files if Path(name).name in _TOKEN_FILES]
    folders = sorted({str(path.parent) for path in paths if path.parent.name != "lang_phone"})
    if len(folders) != 1:
        has = f"tokens in {', '.join(folders)}" if folders else "no bpe.model or tokens.txt"
        raise UserError(f"{source} has {has}. Name the folder of its tokens with --lang-dir.")
    return [str(path) for path in paths if str(path.parent) == folders[0]]


def _choose(
    files: Sequence[str], fetch: Callable[[str], Path], source: str, lang_dir: Path | None
) -> tuple[Path, Path]:
    checkpoint = _checkpoint_among(files, source)
    if lang_dir is None:
        *_, lang_dir = (fetch(name).parent for name in _tokens_among(files, source))
    return fetch(checkpoint), lang_dir


def find_files(source: Path, lang_dir: Path | None) -> tuple[Path, Path]:
    """Return the checkpoint and the folder of tokens, for a file, a folder or an OWNER/NAME."""
    if source.is_dir():
        files = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
        return _choose(sorted(files), source.joinpath, str(source), lang_dir)
    name = hub_name(source.absolute())
    if name is None:
        if lang_dir is None:
            raise UserError("give --lang-dir, the folder of its tokens, such as data/lang_bpe_500.")
        return source, lang_dir
    from huggingface_hub import hf_hub_download, list_repo_files  # Slow to import.

    repository, _, revision = name.partition("@")

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(repository, file, revision=revision or None))

    with fetching(name):
        files = list_repo_files(repository, revision=revision or None)
        return _choose(files, fetch, name, lang_dir)
