"""The language model and the hotwords that a search adds to the acoustic scores."""

import logging
from pathlib import Path

from nunatak.decoding.config import SearchConfig
from nunatak.decoding.lm.files import LmFiles, find_models
from nunatak.decoding.lm.hotwords import DEFAULT_BOOST, Hotwords, read_hotwords
from nunatak.decoding.lm.model import LanguageModel
from nunatak.errors import UserError
from nunatak.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_RESCORING = ("nbest-rescoring", "whole-lattice-rescoring")


def find_language_models(
    config: SearchConfig, default: Path | None, uses_beam: bool
) -> LmFiles | None:
    """The files that the flags name, or else those in the `default` folder of stage 2."""
    if config.method == "ctc-decoding":
        return None
    if uses_beam and config.lm_scale == 0 and not (config.lm or config.lm_dir):
        return None
    folder = config.lm_dir or default
    files = LmFiles(config.lm) if config.lm else find_models(folder) if folder else None
    if files is None:
        if config.lm_dir:
            raise UserError(f"{folder} holds no ARPA file. Check --lm-dir, or run stage 2.")
        if config.lm_scale is not None or not uses_beam:
            user = "--lm-scale" if uses_beam else f"--method {config.method}"
            raise UserError(f"{user} needs a language model. Give --lm ARPA, or run stage 2.")
        return None
    second = config.rescoring_lm or files.rescoring
    return LmFiles(files.first, second if config.method in _RESCORING else None)


def load_language_model(files: LmFiles | None, tokenizer: Tokenizer) -> LanguageModel | None:
    if files is None:
        return None
    logger.info("Language model: %s", files.first)
    return LanguageModel(files.first, tokenizer)


def load_hotwords(config: SearchConfig, tokenizer: Tokenizer) -> Hotwords | None:
    if config.hotwords is None:
        return None
    boost = DEFAULT_BOOST if config.hotword_boost is None else config.hotword_boost
    return Hotwords(read_hotwords(config.hotwords, tokenizer, boost), tokenizer)
