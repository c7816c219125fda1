"""The best path through an HLG, on kaldi-decoder."""

from pathlib import Path

import kaldi_decoder
import kaldifst
from torch import Tensor

from nunatak.decoding.graph.options import GraphOptions, ScoredPath

_MIN_LM_SCALE = 1e-3  # stands in for 0, which the scores cannot be divided by
_BEAM_DELTA = 0.5  # Kaldi's default


class KaldiBackend:
    """Finds the best path of each utterance with Kaldi's FasterDecoder, which needs no k2."""

    def __init__(self, hlg_path: Path) -> None:
        self._hlg = kaldifst.StdConstFst.read(str(hlg_path))

    def __call__(
        self, log_probs: Tensor, lengths: list[int], options: GraphOptions
    ) -> list[list[ScoredPath]]:
        # Dividing all else by the LM scale ranks paths the same, and leaves the graph as it is.
        scale = max(options.lm_scale, _MIN_LM_SCALE)
        pruning = kaldi_decoder.FasterDecoderOptions(
            beam=options.search_beam / scale,
            max_active=options.max_active_states,
            min_active=options.min_active_states,
            beam_delta=_BEAM_DELTA / scale,
        )
        results: list[list[ScoredPath]] = []
        for scores, length in zip(log_probs.cpu().numpy(), lengths, strict=True):
            # A decoder's hash table keeps its size, and that sways pruning in the next utterance.
            decoder = kaldi_decoder.FasterDecoder(self._hlg, pruning)
            frames = scores[:length] / scale
            decoder.decode(kaldi_decoder.DecodableCtc(frames))
            if not decoder.reached_final():
                results.append([])
                continue
            _, _, words, costs = kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])
            results.append([(words, -costs.value2 * scale, -costs.value1)])
        return results
