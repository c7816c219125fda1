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

    corpus_dir: Path | None = option(None, "Read this corpus, and not the one that stage 0 made.")
    demo: bool = option(False, "Read the demo that stage 0 made, and not its download.")
    parts: tuple[str, ...] = option((), "Prepare only these parts, and not all that are there.")
    exclude: Path | None = option(None, "Leave out the training utterances that this file lists.")


def prepare(module: DataModule, work: WorkDir, options: Options) -> None:
    from_stage_0 = work.root / ("demo" if options.demo else "download") / module.folder
    corpus_dir = (options.corpus_dir or from_stage_0).resolve()
    prepare_manifests(module, corpus_dir, options.parts, work.manifests, options, options.exclude)


if __name__ == "__main__":
    run_step(prepare, Options, __doc__)
