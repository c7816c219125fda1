"""Validation plots of one TTS utterance, each as (height, width, 3) pixels."""

from collections.abc import Mapping

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from nunatak.audio.mel import MelConfig

WIDTH = 10  # inches, at 100 dpi
MAX_LABELS = 48  # token labels that fit on an axis


def _figure(height: float) -> Figure:
    # The margins are fixed, since a layout engine would draw everything twice, at every validation.
    figure = Figure(figsize=(WIDTH, height), dpi=100)
    figure.subplots_adjust(0.07, 0.5 / height, 0.99, 1 - 0.35 / height, wspace=0.14, hspace=0.3)
    return figure


def _pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def spectrograms(panels: Mapping[str, Tensor], config: MelConfig) -> np.ndarray:
    """Draw spectrograms of (frames, bins) under their titles, in the colour scale of the first."""
    figure, first = _figure(1.7 * len(panels) + 0.4), next(iter(panels.values()))
    bins = np.linspace(0, config.num_mel_bins - 1, 4).round().astype(int)
    kilohertz = [f"{hertz / 1000:.1f}" for hertz in config.bin_frequencies()[bins]]
    longest = max(map(len, panels.values())) / config.frames_per_second
    rows = figure.subplots(len(panels), sharex=True)
    for axes, (title, mel) in zip(rows, panels.items(), strict=True):
        axes.imshow(
            mel.T.float().cpu().numpy(),
            "magma",
            aspect="auto",
            origin="lower",
            interpolation="nearest",
            vmin=float(first.min()),
            vmax=float(first.max()),
            extent=(0, len(mel) / config.frames_per_second, -0.5, mel.size(1) - 0.5),
        )
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_yticks(bins, kilohertz)
        axes.set(ylabel="kHz", xlim=(0, longest))
    rows[-1].set_xlabel("seconds")
    return _pixels(figure)


def gate(logits: Tensor, step_seconds: float) -> np.ndarray:
    """Draw the stop gate's probability at each decoder step, beside the true end."""
    figure = _figure(2.3)
    axes, ends = figure.subplots(), step_seconds * np.arange(1, len(logits) + 1)
    axes.plot(ends, ends == ends[-1], color="0.7", linewidth=4, label="true")
    axes.plot(ends, logits.sigmoid().float().cpu().numpy(), marker=".", label="predicted")
    axes.axhline(0.5, color="0.5", linestyle=":", label="threshold")
    axes.set_title("Stop gate", loc="left", fontsize=11)
    axes.set(xlabel="seconds", ylabel="probability", xlim=(0, 1.01 * ends[-1]))
    axes.legend(frameon=False, loc="upper left", ncols=3)
    return _pixels(figure)


def alignment(heads: Tensor, spelling: str, step_seconds: float) -> np.ndarray:
    """Draw attention weights of (heads, steps, tokens).

    `spelling` has a character for each token but the last.
    """
    figure = _figure(5.2)
    panels = {
        "The sharpest guided head": heads[heads.amax(dim=-1).mean(dim=-1).argmax()],
        f"The mean of all {len(heads)}": heads.mean(dim=0),
    }
    for axes, (title, weights) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        steps, tokens = weights.shape
        axes.imshow(
            weights.T.float().cpu().numpy(),
            aspect="auto",
            origin="lower",
            interpolation="nearest",
            vmin=0,
            extent=(0, steps * step_seconds, -0.5, tokens - 0.5),
        )
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("seconds")
    left = figure.axes[0]
    left.set_ylabel("token")
    is_in_font = all(character < "\u0500" for character in spelling)  # up to Cyrillic
    if len(spelling) <= MAX_LABELS and is_in_font:
        left.set_yticks(range(len(spelling)), list(spelling), fontsize=7)
    return _pixels(figure)
