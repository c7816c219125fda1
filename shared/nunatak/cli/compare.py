"""Compare runs: the settings that differ, training curves, results and significance tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Parser, Settings, from_values, option
from nunatak.errors import UserError
from nunatak.files import write_text
from nunatak.files.ownership import refuse_foreign
from nunatak.logs import log_to_terminal


@dataclass(frozen=True)
class CompareConfig:
    """Comparing."""

    output: Path = option(Path("compare.html"), "HTML report, with the curves.")


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    parser = Parser([CompareConfig], __doc__, "nunatak compare")
    parser.usage = "%(prog)s EXP_DIR EXP_DIR... [FLAGS]"
    flags, folders = parser.read_with_paths(argv)
    output = from_values(CompareConfig, flags).output
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {output} will be a web page. End its name in .html.")
    refuse_foreign([output], "Move it away, or give another --output.")
    from nunatak.evaluation import compare  # matplotlib is slow to import.
    from nunatak.recipe import asr_flags, tts_flags

    library = Settings([*asr_flags.TRAIN_GROUPS, *tts_flags.TRAIN_GROUPS])
    runs = compare.read_runs(folders)
    tables = compare.tables(runs, library.plain("result", "run", "host"))
    for title, rows in tables:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        print(title, *lines, "", sep="\n")
    write_text(output, compare.page(runs, tables))
    print(f"The curves are in {output}")
    return 0
