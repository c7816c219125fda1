"""Stage 0: download and unpack a recipe's corpus into download/."""

from dataclasses import dataclass

from nunatak.config import option
from nunatak.data.corpus import DataModule
from nunatak.data.download import OPENSLR, Archive, announce_cost, fetch_archive
from nunatak.data.workdir import WorkDir
from nunatak.recipe.pipeline.steps import run_step

MUSAN = Archive(
    f"{OPENSLR}/resources/17/musan.tar.gz", "0c472d4fc0c5141eca47ad1ffeb2a7df", "musan", "musan"
)


@dataclass(frozen=True)
class Options:
    """Download."""

    parts: tuple[str, ...] = option((), "Parts to fetch (default: the recipe's choice)")
    mirror: str | None = option(None, "Download server with the same paths as the original.")
    musan: bool = option(False, "Fetch MUSAN, 11 GB of noise, instead of the corpus")


def download(module: DataModule, work: WorkDir, options: Options) -> None:
    archives = [MUSAN] if options.musan else list(module.archives(options.parts))
    announce_cost(archives, work.root / "download", options.mirror)
    for archive in archives:
        fetch_archive(archive, work.root / "download", options.mirror)


if __name__ == "__main__":
    run_step(download, Options, __doc__)
