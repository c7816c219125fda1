"""Mel filters on Slaney's scale, as librosa makes them."""

import numpy as np


def slaney_filters(fft_size: int, bins: int) -> np.ndarray:
    """Triangles of equal area, (bins, frequencies), for audio at 16 kHz."""
    frequencies = np.fft.rfftfreq(fft_size, 1 / 16000)
    # The scale has 15 equal steps up to 1 kHz, and then 27 to each factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    peaks = 2 / (edges[2:] - edges[:-2])
    return np.array([np.interp(frequencies, edges[i:][:3], [0, peaks[i], 0]) for i in range(bins)])
