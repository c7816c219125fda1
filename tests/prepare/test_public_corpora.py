"""Public corpora are read in the layouts in which they ship, and unclear tables are refused."""

import json
import random
import wave

import pytest

from nunatak.errors import UserError
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.read import read_user_corpus

TEXTS = ['Well, the "text, path', "two; and: more", "three"]
PARTS = ("train", "dev", "test")


class Corpus:
    """Writes a corpus, and notes the audio, the text, the part and the speaker of each clip."""

    def __init__(self, root):
        self.root, self.clips = root, set()

    def write(self, name, *lines):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.root / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)

    def record(self, name, text, part="train", speaker=""):
        self.write(name)
        with wave.open(str(self.root / name), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(800))
        self.clips.add((self.root / name, text, part, speaker))

    def read(self, name="", **flags):
        found = read_user_corpus(self.root / name, CorpusOptions(**flags), str)
        assert not [u.fault for u in found if u.fault]
        return {(u.audio, u.text, u.part, u.speaker) for u in found}

    def faults(self):
        return [u.fault for u in read_user_corpus(self.root, CorpusOptions(), str) if u.fault]


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


def clips():
    return [(part, n, text) for part in PARTS for n, text in enumerate(TEXTS)]


def ljspeech(c):
    c.write("README", "Read by one speaker.")
    for n, text in enumerate(TEXTS):
        c.write("metadata.csv", f"LJ001-000{n}|{text} 1st|{text} first")
        c.record(f"wavs/LJ001-000{n}.wav", f"{text} first")


def fleurs(c):
    for part, n, text in clips():
        cells = [7, f"{n}.wav", f"{text}.", text, f"{' '.join(text)} |", 400, "FEMALE"]
        c.write(f"{part}.tsv", "\t".join(map(str, cells)))
        c.record(f"audio/{part}/{n}.wav", text, part)


def voxpopuli(c):
    for part, n, text in clips():
        name = f"201{n}0101-0900-PLENARY-en_2010-12:00:0{len(part)}_{n}"
        if not n:
            c.write(f"asr_{part}.tsv", "id\traw_text\tnormalized_text\tspeaker_id\tsplit\tgender")
        texts = f"{text}!\t{text}" if n else f"{text}\t"
        c.write(f"asr_{part}.tsv", f"{name}\t{texts}\t9{n}\t{part}\tmale")
        c.record(f"201{n}/{name}.ogg", text, part, f"9{n}")
    c.write("asr_en.tsv", "id_|session_id|speaker_id|original_text|normed_text", "en_1|s|9|A.|a")


def mls(c):
    c.write("metainfo.txt", "SPEAKER | GENDER | PARTITION | MINUTES", "4 | F | train | 2.5")
    c.write("train/limited_supervision/1hr/0/handles.txt", "5_1_000000")
    for part, n, text in clips():
        name = f"{len(part)}_1_00000{n}"
        c.write(f"{part}/transcripts.txt", f"{name}\t{text}")
        c.write(f"{part}/segments.txt", f"{name}\thttp://example.org/a.mp3\t0.5\t9.5")
        c.record(f"{part}/audio/{len(part)}/1/{name}.opus", text, part, str(len(part)))


def common_voice_on_the_hub(c):
    for part, n, text in clips():
        if not n:
            c.write(f"transcript/en/{part}.tsv", "client_id\tpath\tsentence\tup_votes")
        c.write(f"transcript/en/{part}.tsv", f"x\t{part}{n}.mp3\t{text}\t2")
        c.record(f"audio/en/{part}/en_{part}_{n}/{part}{n}.mp3", text, part, "x")


def audiofolder(c):
    for part, n, text in clips():
        c.write(f"{part}/metadata.jsonl", json.dumps({"file_name": f"{n}.wav", "text": text}))
        c.record(f"{part}/{n}.wav", text, part)


def audiofolder_with_one_table(c):
    c.write("metadata.csv", "file_name,transcription")
    for part, n, _ in clips():
        c.write("metadata.csv", f"data/{part}/{n}.wav,word")
        c.record(f"data/{part}/{n}.wav", "word", part)


def line_index(c):
    for gender, tabs in (("female", "\t"), ("male", "\t\t")):
        for n, text in enumerate(TEXTS):
            speaker = f"ta{gender[0]}_0123{n}"
            c.write(f"line_index_{gender}.tsv", f"{speaker}_00012345678{tabs}{text}")
            c.record(f"ta_in_{gender}/{speaker}_00012345678.wav", text, speaker=speaker)


def line_index_with_commas(c):
    for n, text in enumerate(TEXTS):
        c.write("line_index.csv", f"EN000{n}, wef_01234_0001234567{n}, {text}")
        c.record(f"wef_01234_0001234567{n}.wav", text, speaker="wef_01234")


def utt_spk_text(c):
    for n, text in enumerate(["one", "two", "three"]):
        c.write("utt_spk_text.tsv", f"0{n}ab\tf{n}e\t{text}")
        c.record(f"data/0{n}/0{n}ab.flac", text, speaker=f"f{n}e")


def librispeech(c):
    c.write("SPEAKERS.TXT", ";ID |SEX| SUBSET |MINUTES| NAME", "1 | F | train-clean-5 | 25.03 | K")
    for part, size in (("train-clean-5", 21), ("dev-clean", 1), ("test-clean", 1)):
        for speaker in (f"{len(part)}{n}" for n in range(size)):
            c.write(f"{part}/{speaker}/2/{speaker}-2.trans.txt", f"{speaker}-2-0000 A B")
            named = part if size > 1 else part.partition("-")[0]
            c.record(f"{part}/{speaker}/2/{speaker}-2-0000.flac", "A B", named, speaker)


def aishell(c):
    for part, n, _ in clips():
        speaker = f"S000{len(part)}"
        c.write("transcript/aishell_transcript_v0.8.txt", f"BAC009{speaker}W000{n} 广州 市")
        c.record(f"wav/{part}/{speaker}/BAC009{speaker}W000{n}.wav", "广州 市", part, speaker)


def manifest_from_another_machine(c):
    for part, n, text in clips():
        row = {"audio_filepath": f"/mnt/old/{part}/{n}.wav", "text": text}
        c.write(f"manifests/{part}.json", json.dumps(row))
        c.record(f"sound/{part}/{n}.wav", text, part)


def path_speaker_text(c):
    for n, text in enumerate(TEXTS):
        c.write("filelist.txt", f"wavs/{n}.wav|{n // 2}|{text}")
        c.record(f"wavs/{n}.wav", text, speaker=str(n // 2))


@pytest.mark.parametrize(
    "layout",
    [
        *(ljspeech, fleurs, voxpopuli, mls, common_voice_on_the_hub, audiofolder, line_index),
        *(audiofolder_with_one_table, line_index_with_commas, utt_spk_text, librispeech, aishell),
        *(manifest_from_another_machine, path_speaker_text),
    ],
)
def test_a_corpus_is_read_as_it_ships(layout, corpus):
    layout(corpus)
    assert corpus.read() == corpus.clips


@pytest.mark.parametrize("flags", [{}, {"audio_column": "1", "text_column": "2"}])
@pytest.mark.parametrize("separator", "|\t;")
def test_the_separator_is_judged_from_many_rows(separator, flags, corpus):
    choose = random.Random(separator)
    for n in range(30):
        text = choose.choice([", ", " ", ","] if n else [", "]).join(["set", "end", "of words"])
        corpus.write("list.csv", f"{n}.wav{separator}{text}")
        corpus.record(f"deep/down/{n}.wav", text)
    assert corpus.read("list.csv", **flags) == corpus.clips


def test_a_missing_clip_is_not_replaced_by_its_namesake_in_another_split(corpus):
    fleurs(corpus)
    (corpus.root / "audio/train/0.wav").unlink()
    assert [fault.partition(",")[0] for fault in corpus.faults()] == ["the audio file is missing"]


def test_a_name_that_fits_two_recordings_is_a_fault(corpus):
    corpus.write("list.csv", "path,text", "a.wav,one")
    corpus.record("x/a.wav", "")
    corpus.record("y/a.wav", "")
    assert "could be" in corpus.faults()[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a|anna|zero", "could be in column 2 or 3"),
        ("a\tgood morning\tbonjour à tous", "could be in column 2 or 3"),
        ("a.wav,0.5,2.0,hello there", "may be times"),
        ("a 1 anna 0.5 2.0 hello there", "may be times"),
        ("a.wav\t48000", "no column holds words"),
        ("b|hello there", "no column names recordings"),
    ],
)
def test_an_unclear_table_is_refused(row, message, corpus):
    corpus.write("list.txt", row)
    corpus.record("a.wav", "")
    with pytest.raises(UserError, match=message):
        corpus.read("list.txt")


def test_two_versions_of_a_table_are_not_one_corpus(corpus):
    ljspeech(corpus)
    corpus.write("old.csv", "LJ001-0000|an older text")
    with pytest.raises(UserError, match="several lists"):
        corpus.read()
