"""The encoders that flags and checkpoints can name."""

import pkgutil

from nunatak.models.encoders.base import Encoder
from nunatak.runtime.user_code import class_path

# Each is imported when it is chosen, so it may need a package that the others do without.
ENCODERS = {
    "conformer": "nunatak.models.encoders.conformer:Conformer",
    "fastconformer": "nunatak.models.encoders.fastconformer:FastConformer",
    "parakeet": "nunatak.models.encoders.fastconformer:Parakeet",
    "zipformer": "nunatak.models.encoders.zipformer.encoder:Zipformer",
    "deepspeech": "nunatak.models.encoders.deepspeech:DeepSpeech",
    "deepspeech2": "nunatak.models.encoders.deepspeech:DeepSpeech2",
    "icefall_conformer": "nunatak.models.encoders.icefall_conformer:IcefallConformer",
    "huggingface": "nunatak.models.encoders.huggingface:HuggingFaceEncoder",
    "whisper": "nunatak.models.encoders.whisper:WhisperEncoder",
    "whole_whisper": "nunatak.models.whisper.encoder:WholeWhisperEncoder",
}


def encoder_class(name: str) -> type[Encoder]:
    return pkgutil.resolve_name(ENCODERS[name])


def encoder_name(kind: type[Encoder]) -> str:
    """The name under which a checkpoint records an encoder's class."""
    names = {place: name for name, place in ENCODERS.items()}
    return names.get(f"{kind.__module__}:{kind.__name__}") or class_path(kind)
