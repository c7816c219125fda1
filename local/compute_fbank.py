"""Stage 1: compute the recipe's features, and write the cuts into data/fbank/."""

import re
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option, parse_flags
from nunatak.data.corpus import DataModule
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError, report_errors
from nunatak.logs import log_to_terminal
from nunatak.prepare.features import extract_corpus, extract_noise, extract_share
from nunatak.prepare.manifests import StageOneOptions
from nunatak.recipe.find import find_recipe, load_datamodule
from nunatak.recipe.pipeline.steps import StepPlace, module_for_preparation, run_step


@dataclass(frozen=True)
class Options(StageOneOptions):
    """Features."""

    musan_dir: Path | None = option(None, "MUSAN, or any folder of noise recordings.")
    features: str = option("all", "Features to compute: all, or I/N for job I of N.")


def compute(module: DataModule, work: WorkDir, options: Options) -> None:
    extract_corpus(module, work, options)
    if options.musan_dir:
        config = module.feature_config(work)
        extract_noise(options.musan_dir.resolve(), work, config, options.num_jobs)


def compute_share(place: StepPlace, options: Options) -> None:
    """Jobs run in parallel, so each locks its shards and not the work folder."""
    share = re.fullmatch(r"([0-9]+)/([0-9]+)", options.features)
    if not share or not 1 <= int(share[1]) <= int(share[2]):
        raise UserError(f"--features is {options.features!r}. Use all, or I/N with I from 1 to N.")
    log_to_terminal()
    module = module_for_preparation(load_datamodule(find_recipe(place.recipe)))
    work = WorkDir(place.work_dir.absolute())
    extract_share(module, work, int(share[1]), int(share[2]), options.num_jobs)


if __name__ == "__main__":
    with report_errors():
        settings = parse_flags([StepPlace, Options], __doc__)
        if settings[Options].features == "all":
            run_step(compute, Options, __doc__)
        else:
            compute_share(settings[StepPlace], settings[Options])
