"""The pretrained families, by the name of the encoder in their checkpoints."""

from nunatak.audio.features import Features
from nunatak.models.pretrained.family import Family, Values
from nunatak.models.pretrained.icefall.zipformer import ZipformerFamily
from nunatak.models.pretrained.parakeet import ParakeetFamily
from nunatak.models.pretrained.wav2vec2 import Wav2Vec2Family
from nunatak.models.pretrained.whisper import WhisperFamily
from nunatak.models.pretrained.whisper_encoder import WhisperEncoderFamily

FAMILIES: dict[str, Family] = {
    "zipformer": ZipformerFamily(),
    "parakeet": ParakeetFamily(),
    "huggingface": Wav2Vec2Family(),
    "whisper": WhisperEncoderFamily(),
    "whole_whisper": WhisperFamily(),
}


def family_of(state: Values) -> Family:
    return FAMILIES.get(state.get("encoder", {}).get("name")) or Family()


def stored_features(state: Values) -> Features:
    return family_of(state).features.from_state(state["features"])
