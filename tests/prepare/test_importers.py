"""Each form of a user's corpus, through stage 1's manifests."""

import json
import random
import re
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
import soundfile

from helpers import ROOT
from nunatak.data.cuts import cut_text, load_samples, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.prepare.features import extract_corpus
from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
from nunatak.recipe.find import load_datamodule
from nunatak.text.asr_rules import normalize_text

Custom = load_datamodule(ROOT / "egs/custom/ASR")
WORDS = ("ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE")
NO_SPLITS = {"dev_share": 0, "test_share": 0}


def prepare(corpus, work, max_bad_share=0.02, **flags):
    """Each part's supervisions."""
    module = Custom()
    module.prepare_options = Custom.PrepareOptions(**flags)
    prepare_manifests(module, corpus, (), WorkDir(work).manifests, StageOneOptions(max_bad_share))
    parts = Manifests(WorkDir(work).manifests, "custom", "recordings").parts()
    supervisions = Manifests(WorkDir(work).manifests, "custom", "supervisions")
    return {part: list(read_manifest(supervisions.path(part))) for part in parts}


def heard(corpus, work, **flags):
    """The text and the samples of every cut."""
    parts, fbank = prepare(corpus, work, **flags), WorkDir(work).fbank
    extract_corpus(Custom(), WorkDir(work), StageOneOptions())
    cuts = [cut for part in parts for cut in read_manifest(Manifests(fbank, "custom").path(part))]
    return sorted((cut_text(cut), load_samples(cut, fbank, 8000).tobytes()) for cut in cuts)


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def faults(work):
    return (work / "data/manifests/custom_left_out.tsv").read_text()


@pytest.fixture
def clips(real_data, tmp_path):
    """(path, text, speaker) of 12 clips, in tmp_path/corpus/clips."""
    (folder := tmp_path / "corpus/clips").mkdir(parents=True)
    names = [(d, s) for d in (0, 3, 7) for s in ("george", "lucas", "nicolas", "theo")]
    for digit, speaker in names:
        shutil.copy(real_data / f"fsdd/recordings/{digit}_{speaker}_0.wav", folder)
    return [(folder / f"{d}_{s}_0.wav", WORDS[d], s) for d, s in names]


def as_csv(folder, clips):
    rows = (f"clips/{path.name},{text.lower()},{speaker}" for path, text, speaker in clips)
    return write(folder / "all.csv", "path,text,speaker", *rows)


def as_common_voice(folder, clips):
    rows = [f'{speaker}\t{path.name}\tx\t"{text.title()}.\t2' for path, text, speaker in clips]
    chosen = {"train": rows[:8], "dev": rows[8:10], "test": rows[10:], "validated": rows}
    for name, lines in chosen.items():
        write(folder / f"{name}.tsv", "client_id\tpath\tsentence_id\tsentence\tup_votes", *lines)
    write(folder / "clip_durations.tsv", "clip\tduration[ms]")
    return folder


def as_nemo(folder, clips):
    rows = ({"audio_filepath": str(p), "duration": 0.5, "text": t} for p, t, _ in clips)
    return write(folder / "manifest.json", *map(json.dumps, rows))


def as_wenet(folder, clips):
    rows = ({"key": p.stem, "wav": f"clips/{p.name}", "txt": t} for p, t, _ in clips)
    return write(folder / "data/train/data.list", *map(json.dumps, rows))


def as_kaldi(folder, clips, entry="clips/{}"):
    write(folder / "data/all/wav.scp", *(f"{p.stem} {entry.format(p.name)}" for p, *_ in clips))
    write(folder / "data/all/text", *(f"{p.stem}\t{text}" for p, text, _ in clips))
    write(folder / "data/all/utt2spk", *(f"{p.stem} {speaker}" for p, _, speaker in clips))
    return folder / "data/all"


def joined(folder, clips):
    """One long recording, and each clip's start and end in it."""
    pieces = [soundfile.read(path, dtype="int16")[0] for path, *_ in clips]
    soundfile.write(folder / "long.flac", np.concatenate(pieces), 8000)
    edges = np.cumsum([0, *map(len, pieces)]) / 8000
    return list(zip(edges, edges[1:], (text for _, text, _ in clips), strict=False))


def as_kaldi_segments(folder, clips):
    spans = list(enumerate(joined(folder, clips)))
    write(folder / "wav.scp", "long long.flac")
    write(folder / "feats.scp", "u0 feats.ark:7")
    write(folder / "reco2dur", f"long {spans[-1][1][1]:.1f}")
    rounded_up = {len(spans) - 1: 0.04}
    lines = (f"u{n} long {s} {e + rounded_up.get(n, 0)}" for n, (s, e, _) in spans)
    write(folder / "segments", *lines)
    write(folder / "text", *(f"u{n} {text}" for n, (*_, text) in spans))
    return folder


def as_german_spreadsheet(folder, clips):
    rows = (f"{s};{e};{t}".replace(".", ",") for s, e, t in joined(folder, clips))
    lines = ["Aufnahmen;;;", "", " File ;Start (s);END;Transcript;", ";;;"]
    text = "\r\n".join([*lines, *(f"long.flac;{row};" for row in rows)])
    (folder / "table.txt").write_bytes(text.encode("utf-16"))
    return folder / "table.txt"


def as_sidecars(folder, clips):
    for number, (path, text, _) in enumerate(clips):
        write(path.with_suffix([".txt", ".lab"][number % 2]), "\ufeff" + text + "\r")
    return write(folder / "README.txt", "Digits, spoken.").parent


def as_lhotse(folder, clips, *, as_cuts=False):
    from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

    spans = enumerate(joined(folder, clips))
    speech = soundfile.read(folder / "long.flac", dtype="int16")[0]
    soundfile.write(folder / "call.wav", np.stack([speech[::-1], speech], axis=1), 8000)
    recordings = RecordingSet.from_recordings([Recording.from_file(folder / "call.wav")])
    supervisions = SupervisionSet.from_segments(
        SupervisionSegment(f"u{n}", "call", s, round(e - s, 6), 1, text)
        for n, (s, e, text) in spans
    )
    if as_cuts:
        cuts = CutSet.from_manifests(recordings, supervisions).trim_to_supervisions(False)
        cuts.to_file(folder / "cuts.jsonl.gz")
    else:
        recordings.to_file(folder / "my_recordings_all.jsonl.gz")
        supervisions.to_file(folder / "my_supervisions_all.jsonl.gz")
    return folder


def as_lhotse_cuts(folder, clips):
    return as_lhotse(folder, clips, as_cuts=True)


def expected(clips):
    return sorted((text, soundfile.read(p, dtype="float32")[0].tobytes()) for p, text, _ in clips)


FORMS = [
    *(as_csv, as_common_voice, as_nemo, as_wenet, as_kaldi, as_kaldi_segments),
    *(as_german_spreadsheet, as_sidecars, as_lhotse, as_lhotse_cuts),
]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_audio_and_text(form, clips, tmp_path, monkeypatch):
    monkeypatch.setattr("nunatak.files.disk_list.BLOCK", 5)  # as in a large corpus
    assert heard(form(tmp_path / "corpus", clips), tmp_path / "work") == expected(clips)


@pytest.mark.slow
@pytest.mark.parametrize("form", [as_csv, as_nemo, as_kaldi])
def test_an_importer_s_memory_does_not_grow_with_the_corpus(form, tmp_path, monkeypatch):
    monkeypatch.setattr("nunatak.files.disk_list.BLOCK", 10)
    peaks = []
    for size in (10, 250, 450):
        (folder := tmp_path / str(size) / "clips").mkdir(parents=True)
        clips = [(folder / f"{n}.wav", "WORD " * 3000, "theo") for n in range(size)]
        for path, *_ in clips:
            soundfile.write(path, np.zeros(80), 8000)
        corpus = form(folder.parent, clips)
        tracemalloc.start()
        assert len(Custom().scan(corpus, ())) == size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 200 * 7500  # half of the further transcripts' bytes


def test_commands_run_only_with_consent(clips, tmp_path):
    entry = f"touch {tmp_path}/ran; cat {tmp_path}/corpus/clips/{{}} |"
    corpus = as_kaldi(tmp_path / "corpus", clips, entry)
    with pytest.raises(UserError, match=r"wav\.scp:1: .*--allow-commands true"):
        prepare(corpus, tmp_path)
    assert not (tmp_path / "ran").exists()
    assert heard(corpus, tmp_path, allow_commands=True) == expected(clips)
    as_kaldi(tmp_path / "corpus", clips, "cat /no/{} |")
    with pytest.raises(UserError, match=r"status 1: cat: /no/"):
        prepare(corpus, tmp_path, allow_commands=True)


def test_formats_rates_channels_and_awkward_names(clips, tmp_path):
    samples = soundfile.read(clips[0][0])[0]
    files = {"a b.mp3": 16000, "é.opus": 48000, "c.ogg": 16000, "x/d.flac": 24000, "y/d.wav": 8000}
    for name, rate in files.items():
        (path := tmp_path / unicodedata.normalize("NFD", name)).parent.mkdir(exist_ok=True)
        kind = {"format": "OGG", "subtype": "OPUS"} if "opus" in name else {}
        soundfile.write(path, np.stack([samples.repeat(rate // 8000)] * 2, axis=1), rate, **kind)
    texts = ["NA", "007", '"a, ""b""\nc"', "null", "1.50"]
    rows = (f"{name},{text}".replace("/", "\\") for name, text in zip(files, texts, strict=True))
    cuts = heard(write(tmp_path / "t.csv", "Audio,Sentence", *rows), tmp_path, **NO_SPLITS)
    assert [text for text, _ in cuts] == ["007", "1.50", "A B C", "NA", "NULL"]
    assert all(abs(len(sound) / 4 - len(samples)) < 80 for _, sound in cuts)


def test_all_faults_are_listed_at_once_with_their_lines(clips, tmp_path):
    a, b, c = (path for path, *_ in clips[:3])
    (tmp_path / "noise.wav").write_text("not audio")
    rows = {
        f"1,{a},0,0.2,fine": None,
        "2,gone.wav,0,1,x": "missing",
        f"1,{b},0,0.2,x": "also at .*:2",
        f"4,{b},0.1,9,x": "past the audio's end",
        f"5,{c},0,0.2,?!": "empty",
        f"6,{c},soon,0.2,x": "no time",
        f"7,{c},0,0.2,yes, no": "6 cells under 5",
        f'8,{c},0,0.2,"open': "quotes",
        f'9,{c},0,0.2,shut"': None,
        f'10,{c},0,"1,234",x': "two ways",
        f"11,{c},0.2,0.1,x": "empty",
    }
    table = write(tmp_path / "t.csv", "id,path,start,end,text", *rows, "12,noise.wav,0,1,x")
    with pytest.raises(UserError, match=r"(?s)10 utterances cannot be used.*custom_left_out\.tsv"):
        prepare(table, tmp_path, **NO_SPLITS)
    for line, cause in enumerate(rows.values(), 2):
        assert bool(cause) == bool(re.search(rf"t\.csv:{line}\t.*{cause or ''}", faults(tmp_path)))
    assert "noise.wav\tunreadable" in faults(tmp_path)
    assert [s["id"] for s in prepare(table, tmp_path, 1, **NO_SPLITS)["train"]] == ["1", "9"]


def test_kaldi_and_sidecar_orphans_are_listed(clips, tmp_path):
    corpus = as_kaldi_segments(tmp_path / "corpus", clips[:3])
    write(corpus / "text", "u0 a", "u0 b", "u1 c", "u9 d")
    with pytest.raises(UserError, match="3 utterances"):
        prepare(corpus, tmp_path, **NO_SPLITS)
    assert all(s in faults(tmp_path) for s in ("text:2\tthe id", "text:4\t", "segments:3\t"))
    as_sidecars(corpus, clips[1:])
    clips[1][0].unlink()
    with pytest.raises(UserError, match=r"(?s)no \.txt or \.lab.*no audio beside"):
        prepare(corpus / "clips", tmp_path)


@pytest.mark.parametrize(
    ("lines", "message", "flags"),
    [
        (["path,text,transcript", "{},a,b"], ":1: the text could be", {"text_column": "text"}),
        (["Title", "path,said", "{},a"], ":2: there is no text column", {"text_column": "Said"}),
        (["{}|a|b"], "--audio-column 1", {"audio_column": "1", "text_column": "2"}),
        (["{}~a"], "--separator", {"separator": "~"}),
    ],
)
def test_columns_that_need_a_flag(lines, message, flags, clips, tmp_path):
    table = write(tmp_path / "t.csv", *(line.format(clips[0][0]) for line in lines))
    with pytest.raises(UserError, match=message):
        prepare(table, tmp_path, **NO_SPLITS)
    assert [s["text"] for s in prepare(table, tmp_path, **flags, **NO_SPLITS)["train"]] == ["A"]


def test_made_splits_part_speakers_and_depend_only_on_the_seed(clips, tmp_path):
    def speakers(**flags):
        parts = prepare(as_csv(tmp_path / "corpus", clips), tmp_path, **flags)
        return {part: sorted({s["speaker"] for s in found}) for part, found in parts.items()}

    first = speakers()
    assert [len(first[part]) for part in ("train", "dev", "test")] == [2, 1, 1]
    random.Random(0).shuffle(clips)
    assert speakers() == first
    assert any(speakers(split_seed=seed) != first for seed in (1, 2, 3))
    assert list(speakers(dev_share=0, test_share=1)) == ["test"]


def test_given_splits_are_kept(clips, tmp_path):
    def sizes(corpus):
        return {part: len(found) for part, found in prepare(corpus, tmp_path).items()}

    corpus = as_common_voice(tmp_path / "corpus", clips)
    assert sizes(corpus) == {"train": 8, "dev": 2, "test": 2}
    (corpus / "dev.tsv").rename(corpus / "test_noisy.tsv")
    assert sizes(corpus) == {"train": 6, "dev": 2, "test": 2, "test-noisy": 2}
    splits = ["Training"] * 7 + ["val"] * 5
    rows = (f"{path},{text},{split}" for (path, text, _), split in zip(clips, splits, strict=True))
    assert sizes(write(tmp_path / "t.csv", "wav,txt,split", *rows)) == {"train": 7, "dev": 5}


def test_limits(clips, tmp_path):
    soundfile.write(tmp_path / "long.flac", np.zeros(301_000), 1000)
    table = write(tmp_path / "t.csv", "path,text", "long.flac,a", f"{clips[0][0]},{'a' * 200_000}")
    with pytest.raises(UserError, match=r"(?s)20,000 characters.*limit of 300 s"):
        prepare(table, tmp_path, **NO_SPLITS)


@pytest.mark.slow
def test_damaged_files_never_crash(clips, tmp_path):
    choose = random.Random(0)
    for form in (as_csv, as_nemo, as_kaldi_segments):
        corpus = form(tmp_path / "corpus", clips)
        path = corpus if corpus.is_file() else corpus / "segments"
        clean, refusals = path.read_text(), 0
        for _ in range(40):
            letters = list(clean)
            for _ in range(4):
                letters[choose.randrange(len(letters))] = choose.choice('",;\t\n{}[]:-\\ 9é')
            path.write_text("".join(letters))
            try:
                assert sum(map(len, prepare(corpus, tmp_path).values())) == len(clips)
            except UserError:
                refusals += 1
        assert refusals


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("“Don’t,” he said — well-known.", "DON'T HE SAID WELL KNOWN"),
        ("Straße 3.5 % [noise]", "STRAßE 3.5 % [NOISE]"),
        ("你好，世界。", "你好世界"),
        ("cafe\u0301\u00a0नमस्ते।", "CAFÉ नमस्ते"),
    ],
)
def test_the_text_rule(text, wanted):
    assert normalize_text(text, "upper", "remove") == wanted
    assert normalize_text(wanted, "upper", "remove") == wanted
    assert (
        normalize_text(text, "keep", "keep").split() == unicodedata.normalize("NFC", text).split()
    )
