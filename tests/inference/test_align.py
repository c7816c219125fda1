"""Aligning long recordings: the search on made-up outputs, the output folder, and the command."""

import csv
import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from helpers import NUNATAK, ROOT, refused, run
from nunatak.audio.io import read_audio
from nunatak.audio.pauses import LONG_PAUSE, MARGIN, cut_at_pauses
from nunatak.cli.align import main
from nunatak.data.cuts import read_manifest
from nunatak.errors import UserError
from nunatak.inference.align import matching, outputs, viterbi
from nunatak.inference.align.alignment import Alignment
from nunatak.inference.align.emissions import Emissions
from nunatak.inference.align.inputs.pairs import find_pairs
from nunatak.inference.align.inputs.text import read_written
from nunatak.inference.align.spelling import Speller
from nunatak.inference.align.tables import OutputFolder, Result, id_prefix
from nunatak.inference.transcribe.config import AlignConfig
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
TOKENIZER = CharTokenizer([*SPECIAL_SYMBOLS, "▁", *LETTERS, *"今天气很好"])
SPELLER, FRAME = Speller(TOKENIZER), 0.02


def sentences(rng, count):
    def word():
        return "".join(rng.choices(LETTERS, k=rng.randint(2, 7)))

    return [" ".join(word() for _ in range(rng.randint(4, 14))) for _ in range(count)]


def speak(texts, rng, error_rate=0.0):
    """A model's output for these sentences, and the first frame of each of their words."""
    path, starts = [0] * 20, []
    for text in texts:
        starts.append([])
        for word in text.split():
            starts[-1].append(len(path))
            for token in TOKENIZER.encode(word):
                path += [token, 0]
            path += [3, 0]
        path += [0] * 25
    logits = torch.randn(len(path), TOKENIZER.vocab_size, generator=torch.manual_seed(0))
    logits[range(len(path)), path] += 12
    for frame, token in enumerate(path):
        if token > 3 and rng.random() < error_rate:
            logits[frame, rng.randrange(4, 30)] = logits[frame, token] + 3
    return Emissions.from_log_probs(logits.log_softmax(dim=1).split(700), SPELLER.is_silent), starts


def written(tmp_path, text, name="text.txt"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_written(tmp_path / name)


def aligned(emissions, words, **options):
    found = matching.Matching(emissions, words, SPELLER, FRAME)
    powers, seconds = np.ones(len(emissions)), len(emissions) * FRAME
    return Alignment(found, powers, seconds, AlignConfig(**options))


@pytest.mark.parametrize("seed", range(12))
def test_what_does_not_match_is_left_out_and_shifts_nothing(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 3 == 1:  # The gaps are then too large for one search.
        monkeypatch.setattr(matching, "_MAX_FRAMES", 1500)
        monkeypatch.setattr(matching, "_MAX_TOKENS", 600)
    if seed % 6 == 4:
        monkeypatch.setattr(matching, "find_anchors", lambda words, tokens: [])
    spoken, text = [], []
    longest = 2 if seed % 6 == 4 else 25
    for _ in range(8):
        spoken += sentences(rng, rng.choice([0, 1, longest]))
        text += sentences(rng, rng.choice([0, 1, longest]))
        both = sentences(rng, rng.randint(1, 12) + 8 * (seed % 6 == 4))
        spoken, text = spoken + both, text + both
    emissions, starts = speak(spoken, rng, error_rate=0.15 * (seed % 2))
    words = written(tmp_path, "".join(f"{line.capitalize()}.\n" for line in text))
    alignment = aligned(emissions, words, max_seconds=4)
    times = dict(zip(spoken, starts, strict=True))
    wanted = [t for line in text for t in times.get(line, [-1] * len(line.split()))]
    assert alignment.matching.starts.tolist() == wanted
    kept = [word for segment in alignment.segments for word in segment.words]
    assert kept == [word for word, start in enumerate(wanted) if start >= 0]
    assert all(0 < s.end - s.start <= 4 for s in alignment.segments)
    assert all(a.end <= b.start for a, b in itertools.pairwise(alignment.segments))
    listed = [p for p in alignment.left_out() if p.cause == "not spoken"]
    unspoken = " ".join(f"{line.capitalize()}." for line in text if line not in times)
    assert " ".join(passage.passage for passage in listed) == unspoken


def test_a_few_words_that_agree_by_chance_are_not_kept(tmp_path):
    rng = random.Random(0)
    first, last, other, foreign = sentences(rng, 4)
    emissions, _ = speak([first, f"{other} OF THE TOWN", last, "YES", first], rng)
    words = written(tmp_path, "\n".join([first, f"{foreign} of the town", last, "Yes", first]))
    lines = {words[word].line for run in aligned(emissions, words).matching.runs() for word in run}
    assert lines == {1, 3, 4, 5}


def test_a_text_that_repeats_itself_is_followed_in_order(tmp_path):
    rng = random.Random(0)
    verse = sentences(rng, 6)
    emissions, starts = speak(sentences(rng, 9) + verse * 40, rng)
    words = written(tmp_path, "\n".join(verse * 40))
    assert aligned(emissions, words).matching.starts.tolist() == [
        t for row in starts[9:] for t in row
    ]


@pytest.mark.parametrize("seed", range(20))
def test_without_gaps_the_path_is_the_best_of_all_ctc_paths(monkeypatch, seed):
    monkeypatch.setattr(viterbi, "_EDGE_COST_WITHIN", 1000.0)
    rng = random.Random(seed)
    words = [[rng.randrange(1, 3) for _ in range(rng.randint(1, 2))] for _ in range(2)]
    log_probs = torch.randn(7, 3, generator=torch.manual_seed(seed)).log_softmax(dim=1)
    emissions = Emissions.from_log_probs([log_probs], np.array([True, False, False]))
    costs = (log_probs.amax(dim=1, keepdim=True) - log_probs).numpy()
    best = min(
        costs[range(7), path].sum()
        for path in itertools.product(range(3), repeat=7)
        if [t for t, _ in itertools.groupby(path) if t] == words[0] + words[1]
    )
    path = viterbi.best_path(emissions, range(7), words, np.zeros(3, bool))
    assert path.costs.sum() == pytest.approx(best, abs=0.01) and not path.in_gap.any()


def test_numbers_signs_and_accents_keep_the_users_spelling(tmp_path):
    lines = ["IT COST TWELVE DOLLARS AT THE CAFE IN NINETEEN TEN", "WELL KNOWN TO ALL AND SUNDRY"]
    emissions, starts = speak([*lines, "今 天 天 气 很 好"], random.Random(0))
    text = "=It cost $12 at the café in 1910. “Well-known” to <all> & sundry!\n\n今天，天气很好。"
    alignment = aligned(emissions, written(tmp_path, text))
    rows = list(outputs.segment_rows({None: alignment}, "a b"))
    assert [(row["text"], row["unchecked"]) for row in rows] == [
        ("=It cost $12 at the café in 1910.", 3),
        ("“Well-known” to <all> & sundry!", 1),
        ("今天，天气很好。", 0),
    ]
    files = {name[-3:]: t for name, t in outputs.recording_files({None: alignment}, "a b").items()}
    ctm = [line.split() for line in files["ctm"].splitlines()]
    assert [line[4] for line in ctm][2:10] == "$12 at the café in 1910 Well known".split()  # noqa: SIM905
    assert float(ctm[2][2]) == pytest.approx(starts[0][2] * FRAME) and ctm[0][0] == "a_b"
    assert "“Well-known” to <all> & sundry!\n" in files["srt"]
    assert files["vtt"].startswith("WEBVTT\n\n00:00:00.400 --> ")
    assert "to &lt;all&gt; &amp; sundry!" in files["vtt"] and "\n今天，天气很好。\n" in files["vtt"]


def results(tmp_path, spoken, text):
    """The texts of the segments, and the cause and the passage of all that is left out."""
    emissions, _ = speak(spoken, random.Random(0))
    alignment = aligned(emissions, written(tmp_path, text))
    texts = [row["text"] for row in outputs.segment_rows({None: alignment}, "a")]
    return texts, [(each.cause, each.passage) for each in alignment.left_out()]


FIRST, LAST = "The night was dark and cold.", "Nobody came to the door."


def said(*texts):
    return [text.upper().rstrip(".") for text in texts]


@pytest.mark.parametrize(
    ("short", "long"),
    [
        *[("Mr.", "mister"), ("Mrs.", "missus"), ("Dr.", "doctor"), ("Mr", "mister")],
        *[("Prof.", "professor"), ("Sra.", "senora"), ("Messrs.", "messieurs"), ("J.", "jay")],
        *[("e.g.", "for example"), ("vs.", "versus"), ("etc.", "et cetera"), ("km", "kilometres")],
        ("Lt. Col.", "lieutenant colonel"),
    ],
)
def test_an_abbreviation_ends_no_sentence(tmp_path, short, long):
    forms = "Then we saw {} Brown at the gate.", "{} Brown was at the gate."
    texts, spoken = ([form.format(word) for form in forms] for word in (short, long))
    assert results(tmp_path, said(*spoken), " ".join(texts)) == (texts, [])


def test_a_short_last_word_is_no_abbreviation(tmp_path):
    texts = ["All of them went to Rome.", "So did I.", LAST]
    found = results(tmp_path, said(texts[0], "you know", *texts[1:]), " ".join(texts))
    assert found == (texts, [("not written", "YOU KNOW")])


@pytest.mark.parametrize("extra", ["yes", "please turn it over now"])
@pytest.mark.parametrize(
    "mark",
    ["12", "3:16", "[00:00:35]", "00:00:35", "(7)", "\n12\n", "\n\n- 113 -\n\n", "\nPage 9\n"],
)
def test_a_number_that_nobody_reads_takes_no_speech(tmp_path, mark, extra):
    texts, listed = results(tmp_path, said(FIRST, extra, LAST), f"{FIRST} {mark} {LAST}")
    assert texts == [FIRST, LAST]
    assert listed == [("not spoken", mark.strip()), ("not written", extra.upper())]


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("12 Nobody came to the door.", "twelve nobody came to the door"),
        ("1984 was a long year.", "nineteen eighty four was a long year"),
        ("12 hombres vinieron a la puerta.", "doce hombres vinieron a la puerta"),
        ("Vinieron a la puerta en\n1910.", "vinieron a la puerta en mil novecientos diez"),
    ],
)
def test_a_number_that_is_read_keeps_its_speech_and_no_other(tmp_path, text, spoken):
    texts, listed = results(
        tmp_path, said(FIRST, "well", spoken, "yes", LAST), f"{FIRST} {text} {LAST}"
    )
    assert texts == [FIRST, " ".join(text.split()), LAST]
    assert listed == [("not written", "WELL"), ("not written", "YES")]


@pytest.mark.parametrize(
    "label", ["NARRATOR:", "NARRATOR:\n", "- Speaker 1:", ">>", "Ann Lee 0:03\n", "[Music]", "1"]
)
def test_what_nobody_reads_costs_no_word_beside_it(tmp_path, label):
    cues = f"{label} {FIRST}", "MAN (off): Nobody came [door slams] to (laughs) the door."
    srt = "".join(f"{n}\n00:00:0{n},000 --> 00:00:0{n},900\n{t}\n\n" for n, t in enumerate(cues, 1))
    texts, listed = results(tmp_path, said(FIRST, LAST), srt)
    assert texts == [FIRST, LAST]
    assert [passage for _, passage in listed] == [
        label.strip(),
        "MAN (off):",
        "[door slams]",
        "(laughs)",
    ]


def test_a_dialogue_is_found_on_the_channels_that_speak_it(tmp_path):
    turns = [f"{line.capitalize()}." for line in sentences(random.Random(3), 7)]
    words = written(tmp_path, "\n".join(turns))
    sides = said(*turns[0:6:2]), said(*turns[1::2])
    channels = {c: aligned(speak(sides[c], random.Random(0))[0], words) for c in (0, 1)}
    rows = list(outputs.segment_rows(channels, "call"))
    assert [(row["channel"], row["text"]) for row in rows] == [
        (n % 2, turns[n]) for n in (0, 2, 4, 1, 3, 5)
    ]
    assert len({row["id"] for row in rows}) == 6
    assert [row["passage"] for row in outputs.left_out_rows(channels)] == [turns[6]]
    ctm = outputs.recording_files(channels, "call")["call.ctm"]
    assert {line.split()[1] for line in ctm.splitlines()} == {"1", "2"}


def test_a_folder_keeps_the_rows_of_earlier_recordings(tmp_path):
    out = tmp_path / "out"

    def add(name, text, overwrite=False):
        (audio := tmp_path / name).parent.mkdir(exist_ok=True)
        audio.touch()
        folder = OutputFolder(out, [audio], overwrite=overwrite)
        folder.refuse_foreign_files()
        own = folder.names[audio]
        segment = {"id": f"{id_prefix(own)}-00000000", "text": text}
        files, listed = {f"{own}.srt": text}, [{"cause": "not spoken", "passage": text}]
        folder.add([Result(audio, audio.with_suffix(".txt"), files, [segment], listed)])
        tables = ("segments.csv", ",", "text"), ("left-out.tsv", "\t", "passage")
        segments, left_out = (
            [row[key] for row in csv.DictReader((out / file).read_text().splitlines(), delimiter=d)]
            for file, d, key in tables
        )
        assert segments == left_out
        return segments

    add("a/talk.wav", "=one")
    assert add("a/other.wav", "two") == [" =one", "two"]
    assert add("b/talk.wav", "three") == [" =one", "two", "three"]
    assert add("a/talk.wav", "four") == ["two", "three", "four"]
    assert add("b/talk.wav", "five") == ["two", "four", "five"]
    assert sorted(path.read_text() for path in out.rglob("*.srt")) == ["five", "four", "two"]

    (out / "other.srt").write_text("corrected")
    with pytest.raises(UserError, match=r"other\.srt would be replaced"):
        add("a/other.wav", "six")
    assert add("a/other.wav", "six", overwrite=True) == ["four", "five", "six"]


@pytest.mark.parametrize("seed", range(20))
def test_cuts_cover_all_words_and_keep_the_limits(seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.exponential(0.25, 2 * rng.integers(1, 300)))
    starts, ends = times[::2], times[1::2]
    pieces = cut_at_pauses(starts, ends, 6)
    assert [word for piece in pieces for word in piece] == list(range(len(starts)))
    for piece in (piece for piece in pieces if len(piece) > 1):
        assert ends[piece[-1]] - starts[piece[0]] + 2 * MARGIN <= 6
        assert (starts[piece[1:]] - ends[piece[:-1]]).max() < LONG_PAUSE


def test_texts_are_found_by_their_recordings_names(tmp_path):
    names = ["a.wav", "A.TXT", "b.mp3", "b.en.srt", "sub/c.flac", "sub/c.flac.txt", "d.wav"]
    for name in [*names, "out/a.srt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    paths = [tmp_path / name for name in names]
    assert find_pairs(tmp_path, None, tmp_path / "out") == dict(
        zip(paths[::2], [*paths[1::2], None], strict=True)
    )
    (tmp_path / "a.vtt").touch()
    with pytest.raises(UserError, match="has several texts"):
        find_pairs(tmp_path / "a.wav", None, tmp_path / "out")
    with pytest.raises(UserError, match=r"no text for .*d\.wav"):
        find_pairs(tmp_path / "d.wav", None, tmp_path / "out")


def test_the_command_adds_a_call_to_a_folder(causal_checkpoint, real_data, tmp_path):
    sides = [read_audio(real_data / f"zipformer/wavs/digits-0{n}.flac", 16000) for n in (2, 3)]
    call = np.stack([np.pad(side, (0, 48000 - len(side))) for side in sides], axis=1)
    texts = ["Two one six.", "Four zero three seven."]
    for name in ("first", "second"):
        soundfile.write(tmp_path / f"{name}.wav", call, 16000)
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))

    def align(name, *flags):
        flags = "--checkpoint", causal_checkpoint, "--audio", tmp_path / name, *flags
        assert main([*map(str, flags), "--output-dir", str(tmp_path)]) == 0
        rows = csv.DictReader((tmp_path / "segments.csv").read_text().splitlines())
        return [(Path(row["path"]).name, row["channel"], row["text"]) for row in rows]

    both = [("first.wav", "0", texts[0]), ("first.wav", "1", texts[1])]
    assert align("first.wav") == both == align("first.wav")
    assert align("second.wav", "--channel", 1) == [*both, ("second.wav", "1", texts[1])]


@pytest.mark.slow
def test_real_speech_becomes_a_corpus(real_data, tmp_path):
    corpus, folder, out = real_data / "LJSpeech-1.1", tmp_path / "talks", tmp_path / "out"
    rows = [line.split("|") for line in (corpus / "metadata.csv").read_text().splitlines()[3:8]]
    clips = [read_audio(next(corpus.glob(f"wavs/{row[0]}.*")), 16000) for row in rows]
    clips = [np.pad(clip, (0, 4000)) for clip in clips]
    ends = np.cumsum([len(clip) for clip in clips]) / 16000
    folder.mkdir()
    soundfile.write(folder / "talk.flac", np.concatenate(clips), 16000)
    foreign = "The quick brown fox jumps over 3 lazy dogs."
    texts = [row[1] for row in rows]
    (folder / "talk.txt").write_text("\n\n".join([*texts[:2], foreign, *texts[3:]]))
    soundfile.write(folder / "wrong.wav", clips[-1], 16000)
    (folder / "wrong.txt").write_text(foreign)

    model = ["--checkpoint", "facebook/wav2vec2-base-960h", "--window", 20, "--overlap", 1]
    output = refused(*NUNATAK, "align", *model, "--audio", folder, "--output-dir", out)
    assert "wrong.txt does not belong to" in output and "1 of 2 recordings" in output
    with (out / "segments.csv").open(newline="") as file:
        segments = list(csv.DictReader(file))
    assert " ".join(row["text"] for row in segments) == " ".join([*texts[:2], *texts[3:]])
    assert "1455" in (out / "talk.srt").read_text()
    for row in segments:
        assert float(row["end"]) < ends[1] + 0.2 or float(row["start"]) > ends[2] - 0.3
    listed = [line.split("\t") for line in (out / "left-out.tsv").read_text().splitlines()[1:]]
    assert [row[1] for row in listed] == ["not spoken", "not written", "not aligned"]
    assert listed[0][2::3] == ["5", foreign] and "FINE TYPOGRAPHY" in listed[1][5]

    flags = ["--corpus-dir", out, "--work-dir", tmp_path / "work"]
    run(ROOT / "egs/custom/ASR/prepare.sh", *flags, "--stop-stage", 1)
    cuts = [cut for path in tmp_path.glob("work/data/fbank/*.gz") for cut in read_manifest(path)]
    assert sorted(cut["id"] for cut in cuts) == [row["id"] for row in segments]

    shutil.copy(out / "talk.srt", tmp_path / "talk.srt")
    again = [*NUNATAK, "align", *model, "--audio", folder / "talk.flac", "--overwrite", "true"]
    lost = refused(*again, "--text", tmp_path / "talk.srt", "--output-dir", tmp_path)
    assert "would replace your text" in lost
