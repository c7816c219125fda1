"""Synthesis of held-out sets, and their section of `report.html`."""

import glob
import logging
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from nunatak.audio.mel import griffin_lim
from nunatak.config import Settings
from nunatak.data.cuts import cut_text, load_features
from nunatak.data.index import CutIndex
from nunatak.data.run import Folders
from nunatak.data.tts_corpus import TtsDataModule, stored_mel_config
from nunatak.errors import UserError
from nunatak.files import json_line, read_records, write_text
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.inference.synthesis.config import HeldOutConfig, SynthesisConfig
from nunatak.inference.synthesis.results import FOLDER, read_results, record_result, result_line
from nunatak.inference.synthesis.voice import Voice
from nunatak.logs import progress_bar
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.reporting.media import Sound
from nunatak.reporting.page import embedded, write_page
from nunatak.runtime.checkpoints.config import WeightsConfig
from nunatak.runtime.checkpoints.select import choose_checkpoint

logger = logging.getLogger(__name__)

EXAMPLES_SHOWN = 3  # audio examples of each set in the report
_FIX = "Move it away or rename it."


def synthesize_set(
    voice: Voice, name: str, cuts: CutIndex, exp_dir: Path, checkpoint: Path
) -> dict[str, Any]:
    """Write `NAME/ID.wav` and `NAME.jsonl`, and add the result to `results.jsonl`."""
    folder, features = exp_dir / FOLDER, voice.task.features
    if stored_mel_config(cuts) != features:
        raise UserError(
            f"{cuts} has another sample rate than {checkpoint}. Use the work folder that it "
            "was trained in, or give --text-file."
        )
    spoken, sentences = [], []
    for index in range(len(cuts)):
        cut = cuts[index]
        try:
            sentences.append(voice.tokens(cut_text(cut), f"{name}, {cut['id']}"))
            spoken.append(cut)
        except UserError as error:  # One rare character must not fail the whole set.
            logger.warning("%s Left out.", error)
    audio = [f"{name}/{quote(cut['id'], safe='')}.wav" for cut in spoken]
    outputs = [*audio, f"{name}.jsonl", "results.jsonl"]
    refuse_foreign([*(folder / output for output in outputs), exp_dir / "report.html"], _FIX)
    stale = [f"{glob.escape(name)}{kind}/*.wav" for kind in ("", "-true")]
    started, records = time.monotonic(), {}
    with (
        replacing(folder, stale=stale, fix=_FIX) as draft,
        progress_bar(name, len(spoken), " sentences") as bar,
    ):
        for number, speech in voice.speak(sentences):
            cut = spoken[number]
            speech.sound.save(draft / audio[number])
            records[number] = {
                "id": cut["id"],
                "text": cut_text(cut),
                "audio": audio[number],
                "seconds": speech.seconds,
                "true_seconds": cut["duration"],
                "stopped": speech.stopped,
            }
            bar.update()
        elapsed = time.monotonic() - started
        rows = [records[number] for number in range(len(spoken))]
        for row, cut in zip(rows[:EXAMPLES_SHOWN], spoken, strict=False):
            mel = torch.from_numpy(load_features(cut, cuts.folder_of(0)))
            row["true_audio"] = row["audio"].replace("/", "-true/")
            Sound(griffin_lim(mel, features), features.sample_rate).save(draft / row["true_audio"])
        write_text(draft / f"{name}.jsonl", "".join(map(json_line, rows)))
    seconds = sum(row["seconds"] for row in rows)
    result = {
        "set": name,
        "checkpoint": os.path.relpath(checkpoint, exp_dir),
        "sentences": len(cuts),
        "left_out": len(cuts) - len(rows),
        "stopped": sum(row["stopped"] for row in rows),
        "length_ratio": seconds / (sum(row["true_seconds"] for row in rows) or 1),
        "rtfx": seconds / elapsed,
    }
    record_result(exp_dir, result)
    return result


def write_report(exp_dir: Path, title: str) -> Path:
    folder, results = exp_dir / FOLDER, read_results(exp_dir)
    for result in results:
        rows = read_records(folder / f"{result['set']}.jsonl")
        result["unstopped"] = [row for row in rows if not row["stopped"]]
        result["examples"] = [
            row | {key: embedded(folder / row[key]) for key in ("audio", "true_audio")}
            for row in rows[:EXAMPLES_SHOWN]
        ]
    return write_page(exp_dir, title, "inference/synthesis/report.html.jinja", results=results)


def speak_held_out(module: TtsDataModule, settings: Settings, recipe: Path) -> None:
    """Synthesise the parts that --test-sets names, print each one's result and write the report."""
    folders = settings[Folders]
    manifests = folders.cuts(module)
    prepared = manifests.parts()
    names = settings[HeldOutConfig].test_sets or (
        module.test_parts(prepared) or module.valid_parts(prepared)
    )
    if not names or set(names) - set(prepared):
        raise UserError(
            f"{manifests.folder} has no {', '.join(names) or 'held-out part'} to synthesise. Give "
            f"--text, or --test-sets with some of: {', '.join(prepared)}."
        )
    checkpoint = local_checkpoint(choose_checkpoint(folders.exp, settings[WeightsConfig]))
    voice = Voice(checkpoint, settings[SynthesisConfig], recipe)
    for name in names:
        cuts = CutIndex([manifests.path(name)])
        print(result_line(synthesize_set(voice, name, cuts, folders.exp, checkpoint)), flush=True)
    report = write_report(folders.exp, f"{module.corpus}: {folders.exp.name}")
    logger.info("Speech: %s\nReport: %s", folders.exp / FOLDER, report)
