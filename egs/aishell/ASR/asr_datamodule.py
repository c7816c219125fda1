"""AISHELL-1 (Bu et al., 2017): read Mandarin, laid out as data_aishell/wav/PART/SPEAKER/*.wav."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from nunatak.data.corpus import AsrDataModule, Utterance, find_files, require, without_transcript
from nunatak.data.download import OPENSLR, Archive
from nunatak.data.text import read_transcripts
from nunatak.errors import UserError
from nunatak.prepare.demo import append_line, demo_utterances

TRANSCRIPT = "data_aishell/transcript/aishell_transcript_v0.8.txt"
LAYOUT = "data_aishell/, with transcript/ and wav/ in it"
PARTS = ("train", "dev", "test")


def speaker_of(utterance_id: str) -> str:
    return utterance_id[6:11]  # BAC009S0724W0121 -> S0724


def official_part(speaker: str) -> str:
    return "train" if speaker < "S0724" else "dev" if speaker < "S0764" else "test"


class AishellAsrDataModule(AsrDataModule):
    corpus, folder, language = "aishell", "aishell", "Chinese"
    metric = "cer"
    has_untranscribed_audio = True

    def archives(self, parts: Sequence[str]) -> Iterator[Archive]:
        url, md5 = f"{OPENSLR}/resources/33/data_aishell.tgz", "2f494334227864a8a8fec932999db9d8"
        yield Archive(url, md5, "data_aishell", "aishell/data_aishell", "wav/*.tar.gz")

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> Iterator[Utterance]:
        lines = list(read_transcripts(require(corpus_dir / TRANSCRIPT, LAYOUT)))
        wav_dir = require(corpus_dir / "data_aishell/wav", LAYOUT)
        audio = {p: find_files(wav_dir / p, ".wav") for p in PARTS if (wav_dir / p).is_dir()}
        speaker_parts = {speaker_of(name): part for part in audio for name in audio[part]}
        for archive in sorted(wav_dir.glob("S*.tar.gz")):
            if archive.name.removesuffix(".tar.gz") not in speaker_parts:
                raise UserError(
                    f"{archive} is not unpacked. In {wav_dir}, run: "
                    'for f in *.tar.gz; do tar xzf "$f"; done'
                )
        for line in lines:
            speaker = speaker_of(line.id)
            # The transcript names no part, so for missing audio it follows from the speaker.
            likely = speaker_parts.get(speaker) or official_part(speaker)
            part = next((part for part in audio if line.id in audio[part]), likely)
            path = audio.get(part, {}).get(line.id, wav_dir / part / speaker / f"{line.id}.wav")
            yield Utterance(part, line.id, path, line.text, path.parent.name, line.source)
        for part in audio:
            yield from without_transcript(part, audio[part], lines)

    def normalize(self, text: str) -> str:
        """No spaces, and the few full-width letters as plain capitals."""
        return "".join(unicodedata.normalize("NFKC", text).upper().split())

    def write_demo(self, corpus_dir: Path) -> None:
        characters = (Path(__file__).parent / "conf/demo-words.txt").read_text("utf-8").split()
        for utterance in demo_utterances("cmn", characters):
            speaker = f"S{utterance.speaker:04}"
            name = f"BAC009{speaker}W{utterance.number:04}"
            utterance.save(
                corpus_dir / "data_aishell/wav" / utterance.part / speaker / f"{name}.wav"
            )
            append_line(corpus_dir / TRANSCRIPT, " ".join([name, *utterance.words]))
