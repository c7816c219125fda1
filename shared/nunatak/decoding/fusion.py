"""Finds and loads the LMs and the hotwords of shallow fusion."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from nunatak.config import flag
from nunatak.decoding.lm.files import LmFiles, find_models
from nunatak.decoding.lm.hotwords import Hotwords, read_hotwords
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.methods import BeamMethod, LmMethod
from nunatak.decoding.search import Search
from nunatak.errors import UserError

if TYPE_CHECKING:
    from nunatak.decoding.neural.fusion import NeuralFusion

logger = logging.getLogger(__name__)


def find_language_models(
    method: LmMethod, default: Path | None, needed_by: str | None
) -> LmFiles | None:
    """The files that the flags name, or else stage 2's in `default`. `needed_by` requires them."""
    folder = method.lm_dir or default
    files = LmFiles(method.lm) if method.lm else find_models(folder) if folder else None
    if files is None and method.lm_dir:
        raise UserError(f"{folder} holds no ARPA file. Check --lm-dir, or run stage 2.")
    if files is None and needed_by:
        raise UserError(f"{needed_by} needs a language model. Give --lm ARPA, or run stage 2.")
    return files


def load_fusion(
    search: Search, method: BeamMethod, default: Path | None
) -> tuple[LanguageModel | None, Hotwords | None]:
    """Load a beam search's LM and hotwords. Set its `lm_files`, or else drop its scales."""
    tokenizer, files, hotwords = search.model.tokenizer, None, None
    if method.lm_scale or method.lm or method.lm_dir or method.lm_scale_offset:
        given = sorted(method.given & {"lm_scale", "lm_scale_offset"})
        needed_by = flag(given[-1]) if given else None
        files = find_language_models(method, default, needed_by)
    if method.hotwords:
        phrases = read_hotwords(method.hotwords, tokenizer, method.hotword_boost)
        hotwords = Hotwords(phrases, tokenizer)
    if files is None:
        del search.scales["lm_scale"]
        search.scales.pop("lm_scale_offset", None)
        return None, hotwords
    search.lm_files = LmFiles(files.first)
    logger.info("Language model: %s", files.first)
    return LanguageModel(files.first, tokenizer), hotwords


def load_neural(search: Search, method: BeamMethod) -> "NeuralFusion | None":
    if not method.neural_lm_fusion:
        return None
    from nunatak.decoding.neural.fusion import load_neural_fusion  # Greedy search needs no numba.

    return load_neural_fusion(search, method)
