"""Stage 1: check a corpus, and write its lhotse manifests into data/manifests/."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option
from nunatak.data.corpus import DataModule
from nunatak.data.workdir import WorkDir
from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
from nunatak.recipe.pipeline.steps import run_step


@dataclass(frozen=True)
class Options(StageOneOptions):
    """Manifests."""

    corpus_dir: Path | None = option(None, "Corpus folder (default: the one from stage 0)")
    demo: bool = option(False, "Read stage 0's demo corpus in place of its download.")
    parts: tuple[str, ...] = option((), "Corpus parts to prepare (default: all)")
    exclude: Path | None = option(None, "File of training ids to drop.")


def prepare(module: DataModule, work: WorkDir, options: Options) -> None:
    from_stage_0 = work.root / ("demo" if options.demo else "download") / module.folder
    corpus_dir = (options.corpus_dir or from_stage_0).resolve()
    prepare_manifests(module, corpus_dir, options.parts, work.manifests, options, options.exclude)


if __name__ == "__main__":
    run_step(prepare, Options, __doc__)
