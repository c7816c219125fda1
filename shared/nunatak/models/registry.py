"""The models that `--model` can name."""

import pkgutil

from nunatak.errors import UserError
from nunatak.models.base import CtcModel
from nunatak.models.user import import_model, is_import_path

# Imported when chosen, so a model may need a package that others do without.
TRAINABLE = {
    "ctc": "nunatak.models.ctc:ConformerCtc",
    "inter_ctc": "nunatak.models.intermediate:InterCtc",
    "sc_ctc": "nunatak.models.intermediate:SelfConditionedCtc",
    "hc_ctc": "nunatak.models.intermediate:HierarchicalCtc",
    "deepspeech": "nunatak.models.deepspeech:DeepSpeech",
    "deepspeech2": "nunatak.models.deepspeech:DeepSpeech2",
}
# Models that only checkpoints made elsewhere hold: they decode, but train.py cannot start one.
IMPORTED = {
    "icefall_conformer": "nunatak.models.icefall:IcefallConformer",
    "huggingface": "nunatak.models.huggingface:HuggingFaceCtc",
}


def model_class(name: str) -> type[CtcModel]:
    """An import path runs its code, so it must come from the user, never from a checkpoint."""
    if is_import_path(name):
        return import_model(name)
    shipped = TRAINABLE | IMPORTED
    if name not in shipped:
        raise UserError(
            f"there is no model {name!r}. Use one of {', '.join(TRAINABLE)}, or your own as "
            "file.py:Class."
        )
    return pkgutil.resolve_name(shipped[name])
