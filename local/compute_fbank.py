"""Stage 1: compute 80-bin filterbanks, and write the cuts into data/fbank/."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.cli.step import run_step
from nunatak.config import option
from nunatak.data.corpus import AsrDataModule
from nunatak.data.extract import extract_corpus, extract_noise
from nunatak.data.features import FeatureConfig
from nunatak.data.manifests import StageOneOptions
from nunatak.data.workdir import WorkDir


@dataclass(frozen=True)
class Options(StageOneOptions):
    """Features."""

    musan_dir: Path | None = option(None, "MUSAN, or any folder of WAV files of noise")


def compute(module: AsrDataModule, work: WorkDir, options: Options) -> None:
    extract_corpus(module, work, options)
    if options.musan_dir:
        config = FeatureConfig(module.sample_rate)
        extract_noise(options.musan_dir.resolve(), work, config, options.num_jobs)


if __name__ == "__main__":
    run_step(compute, Options, __doc__)
