"""Stage 2: train, fetch or adopt an n-gram model in data/lm/, and build its lexicon and HLG."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.data.corpus import AsrDataModule
from nunatak.data.download import download, from_mirror
from nunatak.data.workdir import WorkDir
from nunatak.decoding.graph.build import cached_graph, estimate_build_bytes
from nunatak.decoding.lm.arpa import MAX_ORDER, count_ngrams
from nunatak.decoding.lm.files import LmFiles, write_listing
from nunatak.decoding.lm.text import read_lm_text
from nunatak.decoding.lm.train import train_ngram
from nunatak.errors import UserError
from nunatak.files import Stamp, file_state
from nunatak.files.ownership import refuse_foreign
from nunatak.prepare.manifests import training_texts
from nunatak.prepare.migrations import WORDS_BY_SCRIPT, lm_had_other_words
from nunatak.recipe.pipeline.steps import run_step
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.loading import load_tokenizer
from nunatak.text.words import split_words

logger = logging.getLogger("nunatak")

AUTO_GRAPH_BYTES = 2.5e9  # With room for the estimate's error, stage 2 stays under 3 GB.


@dataclass(frozen=True)
class Options:
    """Language model."""

    lm: str | None = option(None, "ARPA file to use, or none for no LM.", verbatim=True)
    lm_text: Path | None = option(None, "LM training text (default: the transcripts)")
    lm_order: int = option(3, "Order of the n-gram LM.", at_least=1, at_most=MAX_ORDER)
    hlg: Literal["auto", "true", "false"] = option(
        "auto", "Build the HLG; auto does so if it needs under 3 GB."
    )
    fetch: tuple[str, ...] = option((), "LMs to download, as URL#MD5. A second one rescores.")
    must_fetch: bool = option(False, "Fail if a download fails, and train no LM instead.")
    mirror: str | None = option(None, "Download server with the same paths as the original.")


def fetch(options: Options, lm_dir: Path) -> LmFiles | None:
    """Download the published models. A failure is only a warning without --must-fetch."""
    paths: list[Path] = []
    for url, _, md5 in (source.partition("#") for source in options.fetch):
        path = lm_dir / url.rsplit("/", 1)[1]
        instead = f"{paths[0].name} rescores too" if paths else "one is trained on the transcripts"
        advice = (
            "If you have the model, give it with --lm."
            if options.must_fetch
            else f"For now {instead}."
        )
        try:
            download(from_mirror(url, options.mirror), path, md5 or None, advice)
        except UserError as error:
            if options.must_fetch:
                raise
            logger.warning("%s", error)
            break
        paths.append(path)
    return LmFiles(*paths) if paths else None


def train(module: AsrDataModule, work: WorkDir, tokenizer: Tokenizer, options: Options) -> LmFiles:
    """Train a model on --lm-text or the transcripts, unless it is up to date."""
    source = options.lm_text or training_texts(module, work)
    path = work.data / "lm" / f"{options.lm_order}-gram.arpa"

    def make_stamp(*revisions: str) -> Stamp:
        text = (source, file_state(source)) if isinstance(source, Path) else iter(source)
        return Stamp(path.with_name(f".{path.name}.done"), text, tokenizer.state(), *revisions)

    stamp, cause = make_stamp(), "its text or the tokens have changed"
    if lm_had_other_words(None if isinstance(source, Path) else source, tokenizer):
        if stamp.is_current():
            cause = "it was made with wrong word boundaries"
        stamp = make_stamp(WORDS_BY_SCRIPT)
    if not stamp.is_current():
        refuse_foreign([path], f"To use it as it is, give --lm {path}. Or else delete it.")
        if path.exists():
            logger.warning("%s is made again, since %s.", path, cause)
        logger.info("Training %s on %s", path, options.lm_text or "the training transcripts")
        if isinstance(source, Path):
            sentences = read_lm_text(source, module.normalize, tokenizer)
        else:
            sentences = (split_words(text) for text in source.sample)
        train_ngram(sentences, options.lm_order, path)
        stamp.write([path])
    return LmFiles(path)


def prepare_lm(module: AsrDataModule, work: WorkDir, options: Options) -> None:
    lm_dir = work.data / "lm"
    if options.lm == "none":
        write_listing(lm_dir, None)
        logger.info("There is no language model, as --lm none asks. Decoding can still take --lm.")
        return
    tokenizer = load_tokenizer(work.lang_dir())
    given = Path(options.lm).expanduser().absolute() if options.lm else None
    files = LmFiles(given) if given else fetch(options, lm_dir)
    is_from_transcripts = not (files or options.lm_text)
    files = files or train(module, work, tokenizer, options)
    ngrams = count_ngrams(files.first)
    memory = estimate_build_bytes(tokenizer, files.first)
    if options.hlg == "true" or (options.hlg == "auto" and memory <= AUTO_GRAPH_BYTES):
        try:
            cached_graph(tokenizer, files.first, work.lang_dir())
        except UserError as error:
            if not is_from_transcripts:
                raise
            logger.warning("%s There is no graph; training needs none.", error)
    else:
        logger.info(
            "The HLG is left to the first decode that needs it, and will take about "
            f"{memory / 1e9:.1f} GB of memory to build. --method ctc-beam-search needs none."
        )
    write_listing(lm_dir, files)
    logger.info("%s n-grams in %s", f"{ngrams:,}", files.first)


if __name__ == "__main__":
    run_step(prepare_lm, Options, __doc__)
