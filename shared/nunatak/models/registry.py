"""The models that `--model` can name."""

import importlib
import importlib.util
import os
import pkgutil
import shlex
import traceback
from pathlib import Path

from nunatak.errors import UserError, describe
from nunatak.models.base import CtcModel
from nunatak.user_code import import_file

# Imported when chosen, so a model may need a package that others do without.
TRAINABLE = {
    "ctc": "nunatak.models.asr.ctc:ConformerCtc",
    "inter_ctc": "nunatak.models.asr.inter_ctc:InterCtc",
    "sc_ctc": "nunatak.models.asr.inter_ctc:SelfConditionedCtc",
    "hc_ctc": "nunatak.models.asr.inter_ctc:HierarchicalCtc",
    "deepspeech": "nunatak.models.encoders.deepspeech:DeepSpeech",
    "deepspeech2": "nunatak.models.encoders.deepspeech:DeepSpeech2",
}
# Models that only checkpoints made elsewhere hold: they decode, but train.py cannot start one.
IMPORTED = {
    "icefall_conformer": "nunatak.models.encoders.icefall_conformer:IcefallConformer",
    "huggingface": "nunatak.models.encoders.huggingface:HuggingFaceCtc",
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


TRUST_VARIABLE = "NUNATAK_TRUST_MODEL"


def is_import_path(name: str) -> bool:
    return ":" in name


def with_absolute_file(name: str) -> str:
    """The same class from any current folder."""
    place, _, class_name = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{class_name}" if place.endswith(".py") else name


def trusted_name(stored: str, checkpoint: Path) -> str:
    """What to import for a checkpoint: only ever what the user names, never what it names."""
    named = os.environ.get(TRUST_VARIABLE, "")
    if is_import_path(named) and named.rpartition(":")[2] == stored.rpartition(":")[2]:
        return with_absolute_file(named)
    other = f" (now it names {named!r})" if named else ""
    raise UserError(
        f"{checkpoint} is of the model {stored!r}, and loading it would run that code. If you "
        f"trust the code, set {TRUST_VARIABLE}={shlex.quote(stored)}{other}, with the path that "
        "it has here, and run again."
    )


def import_model(name: str) -> type[CtcModel]:
    place, _, class_name = name.rpartition(":")
    try:
        is_file = place.endswith(".py")
        if is_file and not Path(place).is_file():
            raise UserError(
                f"{Path(place).resolve()}: there is no such model file. Check the path."
            )
        module = import_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UserError(
                f"the model {name}: there is no module {place}. Install it, add its folder to "
                f"PYTHONPATH, or name its file, as in path/to/model.py:{class_name}."
            ) from None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f"{frame.filename}:{frame.lineno}: "
        raise UserError(
            f"the model {name} cannot be imported: {where}{type(error).__name__}: "
            f"{describe(error)}. Fix that, and run again."
        ) from None
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, CtcModel)):
        raise UserError(
            f"{place} has no subclass of nunatak.models.base.CtcModel named {class_name!r}. "
            "See docs/models.md."
        )
    return found
