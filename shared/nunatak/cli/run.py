"""`nunatak run`, and as a script ./run.sh, which defaults to the recipe's folder."""

import sys
from collections.abc import Sequence

from nunatak.errors import report_errors
from nunatak.recipe.pipeline.run import Pipeline


def main(argv: Sequence[str], *, in_checkout: bool = False) -> int:
    Pipeline(argv, in_checkout=in_checkout).run()
    return 0


if __name__ == "__main__":
    with report_errors():
        sys.exit(main(sys.argv[1:], in_checkout=True))
