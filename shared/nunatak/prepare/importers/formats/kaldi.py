"""A Kaldi data folder: wav.scp, text, and optionally segments, utt2spk and reco2dur."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

from nunatak.audio.io import AudioError, audio_info
from nunatak.data.corpus import Utterance
from nunatak.data.text import TranscriptLine
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.files.disk_dict import DiskDict
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.audio_paths import AudioFinder
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats import NEEDS_CONSENT, faulty
from nunatak.prepare.importers.formats.times import parse_seconds

logger = logging.getLogger(__name__)

_ROUNDING_SECONDS = 0.5  # The lengths in reco2dur are often rounded.


def _read_map(path: Path, faults: DiskList[Utterance]) -> DiskDict[TranscriptLine]:
    values = DiskDict[TranscriptLine]()
    for number, line in read_lines(path, normalize=False) if path.is_file() else ():
        name, *rest = line.split(maxsplit=1)
        name = unicodedata.normalize("NFC", name)  # The value may be a path, so it stays as it is.
        value = TranscriptLine(name, "".join(rest), f"{path}:{number}")
        if values.setdefault(name, value) is not value:
            faults.append(faulty(value.source, f"the id is also at {values[name].source}", name))
    return values


def _span(segment: TranscriptLine) -> tuple[str, float, float | None]:
    fields = segment.text.split()
    if len(fields) != 3:
        raise ValueError("expected an utterance id, a recording id, a start and an end")
    end = None if re.fullmatch(r"-1([.,]0*)?", fields[2]) else parse_seconds(fields[2])
    return unicodedata.normalize("NFC", fields[0]), parse_seconds(fields[1]), end


def read_kaldi(folder: Path, options: CorpusOptions) -> DiskList[Utterance]:
    for name in ("wav.scp", "text"):
        if not (folder / name).is_file():
            raise UserError(
                f"{folder / name} is missing. A Kaldi folder needs wav.scp and text; features are "
                "computed from the audio, never taken from feats.scp."
            )
    if (folder / "feats.scp").is_file():
        logger.info("%s is not read: features are computed from the audio.", folder / "feats.scp")
    found = DiskList[Utterance]()
    files = ("wav.scp", "text", "segments", "utt2spk", "reco2dur")
    recordings, texts, segments, speakers, durations = (_read_map(folder / f, found) for f in files)
    find = AudioFinder(folder / "wav.scp", DiskList(r.text.strip('"') for r in recordings.stream()))
    used, has_segments = DiskDict[None](), bool(segments)

    def utterance(name: str, source: str) -> Utterance:
        recording, start, end = _span(segments[name]) if name in segments else (name, 0.0, None)
        used[recording] = None
        if has_segments and name not in segments:
            raise ValueError("the transcript has no line in segments")
        if recording not in recordings:
            raise ValueError(f"the recording {recording} is not in wav.scp")
        if name not in texts:
            raise ValueError("the audio has no line in text")
        audio, text = recordings[recording].text, texts[name].text
        speaker = speakers[name].text if name in speakers else ""
        made = Utterance(part="", id=name, audio=folder, text=text, speaker=speaker, source=source)
        made = made._replace(start=start, end=end, recording=recording)
        if audio.endswith("|"):
            if not options.allow_commands:
                return faulty(recordings[recording].source, NEEDS_CONSENT, name)
            return made._replace(command=audio[:-1].strip())
        if re.search(r"\.ark:\d+$", audio):
            raise ValueError("the audio is inside an archive; extract it with Kaldi's wav-copy")
        return made._replace(audio=find(audio.strip('"')))

    listed = segments or recordings
    for name in chain(listed, (name for name in texts if name not in listed)):
        source = (segments.get(name) or texts.get(name) or listed[name]).source
        try:
            found.append(utterance(name, source))
        except ValueError as error:
            found.append(faulty(source, str(error), name))
    unused = (line for line in recordings.stream() if line.id not in used)
    found.extend(faulty(line.source, "the recording has no segment", line.id) for line in unused)
    _warn_of_wrong_durations(durations, found if durations else ())
    return found


def _warn_of_wrong_durations(
    durations: Mapping[str, TranscriptLine], utterances: Iterable[Utterance]
) -> None:
    audio = DiskDict[Path]()
    audio.update((u.recording, u.audio) for u in utterances if not u.command)
    for name in (name for name in durations if name in audio):
        with suppress(AudioError, ValueError):  # Unreadable audio is listed later.
            info, stated = audio_info(audio[name]), parse_seconds(durations[name].text)
            if abs((seconds := info.samples / info.sample_rate) - stated) > _ROUNDING_SECONDS:
                logger.warning(
                    f"{durations[name].source}: {name} lasts {seconds:.2f} s, not {stated:g} s. "
                    "The audio's own length is used."
                )
