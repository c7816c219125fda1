"""Before any stage: refuse an --lm or an --lm-text that stage 2 would refuse for its size."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option, parse_flags
from nunatak.decoding.lm.arpa import count_ngrams
from nunatak.decoding.lm.text import check_text_size
from nunatak.errors import report_errors


@dataclass(frozen=True)
class Options:
    """Language model."""

    lm: Path | None = option(None, "Check the header of this ARPA file.")
    lm_text: Path | None = option(None, "Count the words of this text.")


if __name__ == "__main__":
    with report_errors():
        options = parse_flags([Options], __doc__)[Options]
        if options.lm:
            count_ngrams(options.lm)
        if options.lm_text:
            check_text_size(options.lm_text)
