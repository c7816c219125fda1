"""Before any stage: refuse a work folder in which a stage would replace another program's files.

icefall gives its manifests, features and tokens the same names. Each step checks its own outputs
too, but by then the earlier steps have written theirs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option, parse_flags
from nunatak.data.workdir import FOREIGN_DATA_FIX, MUSAN_MANIFEST, Manifests, WorkDir
from nunatak.errors import report_errors
from nunatak.files import read_records
from nunatak.files.ownership import is_own, refuse_foreign
from nunatak.recipe.find import find_recipe, load_datamodule
from nunatak.recipe.pipeline.steps import StepPlace, module_for_preparation

USUAL_PARTS = ("train*", "dev*", "valid*", "test*")  # The real ones are known after stage 0.


@dataclass(frozen=True)
class Options:
    """What prepare.sh is about to do."""

    stage: int = option(0, "First stage.")
    stop_stage: int = option(2, "Last stage.")
    parts: tuple[str, ...] = option((), "The parts of stage 1 (default: all)")
    noise: bool = option(False, "Stage 1 computes noise features.")
    units: str = option("char", "Token type of stage 2.")
    vocab_size: str = option("", "Its vocabulary size.")
    tokenizer: str = option("", "The user's tokenizer, if any.")
    lm: str = option("", "The user's ARPA file, if any.")
    lm_order: str = option("", "Order of the n-gram LM, if the recipe has one.")

    def lang_dirs(self) -> list[str]:
        """The folders into one of which stage 2 writes its tokens."""
        pieces = f"lang_bpe_{self.vocab_size}"
        by_units = {"auto": ["lang_char", pieces], "bpe": [pieces], "unigram": [pieces]}
        return (
            ["lang_given"] if self.tokenizer else by_units.get(self.units, [f"lang_{self.units}"])
        )


def stage_1_outputs(work: WorkDir, corpus: str, options: Options) -> Iterator[Path]:
    listings = [folder / f"{corpus}_parts.json" for folder in (work.manifests, work.fbank)]
    yield from listings
    yield work.manifests / f"{corpus}_left_out.tsv"
    yield work.fbank / f"{corpus}_summary.txt"
    prepared = read_records(listings[1])[0]["parts"] if is_own(listings[1]) else None
    for part in options.parts or prepared or USUAL_PARTS:
        for kind in ("cuts", "recordings", "supervisions"):
            path = Manifests(work.fbank if kind == "cuts" else work.manifests, corpus, kind).path(
                part
            )
            yield from sorted(path.parent.glob(path.name))
        if not listings[1].exists():  # Otherwise only those that are out of date are worth reading.
            yield from sorted(work.fbank.glob(f"{corpus}_feats_{part}/feats-*.lca"))
    if options.noise:
        yield work.fbank / MUSAN_MANIFEST


def stage_2_outputs(work: WorkDir, options: Options) -> Iterator[Path]:
    yield work.data / "lang.json"
    last = work.lang_dir().name if is_own(work.data / "lang.json") else None
    for name in [last] if last in options.lang_dirs() else options.lang_dirs():
        yield from (work.data / name / file for file in ("tokens.txt", "bpe.model", "bbpe.model"))
    yield work.data / "lm" / "lm.json"
    if options.lm_order and not options.lm:
        yield work.data / "lm" / f"{options.lm_order}-gram.arpa"


if __name__ == "__main__":
    with report_errors():
        settings = parse_flags([StepPlace, Options], __doc__)
        place, options = settings[StepPlace], settings[Options]
        work = WorkDir(place.work_dir)
        outputs = [work.memory]
        if options.stage <= 2 <= options.stop_stage:
            outputs += stage_2_outputs(work, options)
        if options.stage <= 1 <= options.stop_stage:
            module = module_for_preparation(load_datamodule(find_recipe(place.recipe)))
            outputs += stage_1_outputs(work, module.corpus, options)
        refuse_foreign(outputs, FOREIGN_DATA_FIX)
