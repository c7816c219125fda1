"""Stage 0 of a demo: write a small synthetic corpus into demo/, in the real one's layout."""

import logging

from nunatak.data.corpus import DataModule, NoOptions
from nunatak.data.workdir import WorkDir
from nunatak.files import Stamp
from nunatak.files.draft import replacing
from nunatak.recipe.pipeline.steps import run_step

logger = logging.getLogger("nunatak")


def write_demo(module: DataModule, work: WorkDir, _options: NoOptions) -> None:
    folder = work.root / "demo" / module.folder
    stamp = Stamp(folder.with_name(f".{module.folder}.done"), module.corpus)
    if not stamp.is_current():
        fix = f"To use the corpus as it is, give --corpus-dir {folder}. Or else delete the file."
        with replacing(folder.parent, by="prepare", fix=fix) as draft:
            module.write_demo(draft / folder.name)
            names = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
        stamp.write(folder.parent / name for name in names)
    logger.info("The demo corpus, which is synthetic speech, is in %s", folder)


if __name__ == "__main__":
    run_step(write_demo, NoOptions, __doc__)
