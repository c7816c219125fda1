"""The options of the TTS losses. They need no torch, so --help is quick."""

from dataclasses import dataclass

from nunatak.config import option


@dataclass(frozen=True)
class TtsLossConfig:
    """TTS losses."""

    gate_weight: float = option(1.0, "Weight of the stop-token loss.", at_least=0.001)
    gate_pos_weight: float = option(8.0, "Weight of the last step in that loss.", at_least=0.001)
    guide_weight: float = option(1.0, "Weight of the guided attention loss.", at_least=0)
    guide_sigma: float = option(0.2, "Width of guided attention's diagonal band.", at_least=0.01)
