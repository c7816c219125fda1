"""Stage 0 of a demo: write a small synthetic corpus into demo/, in the real one's layout."""

import logging
import shutil

from nunatak.data.corpus import DataModule, NoOptions
from nunatak.data.workdir import WorkDir
from nunatak.files import Stamp, writing_to
from nunatak.recipe.prepare_step import run_step

logger = logging.getLogger("nunatak")


def write_demo(module: DataModule, work: WorkDir, _options: NoOptions) -> None:
    folder = work.root / "demo" / module.folder
    stamp = Stamp(folder.with_name(f".{module.folder}.done"), module.corpus)
    if not stamp.is_current():
        scratch = folder.with_name(f".{module.folder}.unfinished")
        shutil.rmtree(scratch, ignore_errors=True)
        with writing_to(scratch):
            module.write_demo(scratch)
        shutil.copytree(scratch, folder, dirs_exist_ok=True, copy_function=shutil.move)
        shutil.rmtree(scratch)
        stamp.write(path for path in folder.rglob("*") if path.is_file())
    logger.info("The demo corpus, which is synthetic speech, is in %s", folder)


if __name__ == "__main__":
    run_step(write_demo, NoOptions, __doc__)
