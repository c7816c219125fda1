"""Stage 2 of text-to-speech: list the training text's characters or phonemes, in data/lang_*/."""

import logging
from dataclasses import dataclass
from typing import Literal

from nunatak.config import option
from nunatak.data.tts_corpus import TtsDataModule
from nunatak.data.workdir import WorkDir
from nunatak.files import Stamp
from nunatak.prepare.manifests import training_texts
from nunatak.recipe.pipeline.steps import run_step
from nunatak.text.tokenizer.tts import SpokenTokenizer

logger = logging.getLogger("nunatak")


@dataclass(frozen=True)
class Options:
    """Tokens."""

    units: Literal["char", "phone"] = option("char", "Characters, or phonemes from eSpeak NG")


def list_tokens(module: TtsDataModule, work: WorkDir, options: Options) -> None:
    texts, lang_dir = list(training_texts(module, work)), work.data / f"lang_{options.units}"
    voice = module.espeak_voice if options.units == "phone" else ""
    stamp = Stamp(lang_dir / ".tokens.done", texts, voice)
    if not stamp.is_current():
        work.save_tokens(lang_dir, SpokenTokenizer.learn(texts, voice).save, stamp)
    work.set_lang_dir(lang_dir)
    logger.info("%d tokens in %s", SpokenTokenizer.load(lang_dir).vocab_size, lang_dir)


if __name__ == "__main__":
    run_step(list_tokens, Options, __doc__)
