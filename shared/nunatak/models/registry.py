"""The models that `--model` can name."""

import pkgutil

from nunatak.errors import UserError
from nunatak.models.base import CtcModel

# Imported when chosen, so a model may need a package that others do without.
TRAINABLE = {
    "ctc": "nunatak.models.ctc:ConformerCtc",
}
# Models that only checkpoints made elsewhere hold: they decode, but train.py cannot start one.
IMPORTED: dict[str, str] = {}


def model_class(name: str) -> type[CtcModel]:
    shipped = TRAINABLE | IMPORTED
    if name not in shipped:
        raise UserError(f"there is no model {name!r}. Use one of: {', '.join(TRAINABLE)}.")
    return pkgutil.resolve_name(shipped[name])
