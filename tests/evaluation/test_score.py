"""`nunatak score`: the forms that it reads, pairs and refuses."""

import json
import random
import re
import shutil
import tracemalloc

import kaldialign
import pytest

from helpers import NUNATAK, refused, run
from nunatak.cli import score
from nunatak.errors import UserError
from nunatak.text.alignment import EDIT_DISTANCE, best_pairs


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def scored(tmp_path, capsys):
    """Writes each text to a file whose name says nothing, and scores them."""

    def scored(*texts, flags="", encoding="utf-8"):
        paths = [tmp_path / name for name in ("ref", "hyp", "hyp2")[: len(texts)]]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding, newline="\r\n")
        assert score.main([*map(str, paths), "--format", "jsonl", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return scored


def counts(result):
    return result["errors"], result["ref_length"]


TEXTS = {"a1": "Hello, world", "a2": "", "007": "it's 1.50"}
FORMS = {
    "kaldi": "a1 Hello, world\na2\n\n007  it's 1.50\n",
    "kaldi with a header": "utt_id text\na1 Hello, world\na2\n007  it's 1.50\n",
    "trn": ";; a comment\nHello, world (a1)\n (a2)\nit's 1.50 (007)\n",
    "sphinx": "<s> hello(2) <sil> world </s> (a1 -912)\n(a2 -7)\n<s> it's 1.50 </s> (007 -80)\n",
    "ctm": "a1 1 .5 .2 world .9\na1 1 0 .2 Hello\na2 1 0 1 <eps>\n007 1 0 1 it's\n007 1 1 1 1.50",
    "stm": "a1 A x 0 1.5 <O,M> Hello, world\na2 A x 0 1\n007 A y 0.0 2 it's 1.50\n",
    "jsonl": jsonl(*({"id": k, "text": v, "lang": "en", "wer": 0.5} for k, v in TEXTS.items())),
    "list": json.dumps([{"Utt_ID": k, "text": v} for k, v in TEXTS.items()], indent=1),
    "nemo": jsonl(
        *({"audio_filepath": f"x/{k}.wav", "text": "no", "pred_text": v} for k, v in TEXTS.items())
    ),
    "renamed": jsonl(*({"id": k, "text": "no", "predicted_text": v} for k, v in TEXTS.items())),
    "cuts": jsonl(
        *(
            {"id": k, "supervisions": [{"id": "s", "text": "no", "custom": {"hyp": v}}]}
            for k, v in TEXTS.items()
        )
    ).replace('"id": "s", ', ""),
    "nbest": jsonl(*({"id": k, "hypotheses": [{"text": v}, {}]} for k, v in TEXTS.items())),
    "recogs": "".join(f"{k}:\tref=['no']\n{k}:\thyp={v.split()}\n" for k, v in TEXTS.items()),
    "ours": "".join(f"my clips/{k}.flac\t{v}\n" for k, v in TEXTS.items()),
    "csv": 'My system\n\nID,Text\na1,"Hello, world"\na2,\n,\n007,it\'s 1.50\n',
    "tsv": "".join(f"{k}\t{v}\n" for k, v in {"id": "text", **TEXTS}.items()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_score(scored, form, encoding):
    result = scored("a1 HELLO WORLD\na2 GONE\n007 IT’S 1.50 NOW\n", FORMS[form], encoding=encoding)
    assert (result["errors"], result["deletions"], result["ref_length"]) == (2, 2, 6)
    assert result["missing"] == result["extra"] == [] and result["metric"] == "wer"


def test_missing_ids_are_named_and_count_as_deleted(tmp_path):
    (tmp_path / "ref").write_text("u1 今天天气\nu2 很好\n")
    (tmp_path / "hyp").write_text("u1 今天 天器。\nu9 多\n")
    output = run(*NUNATAK, "score", tmp_path / "ref", tmp_path / "hyp")
    assert "CER 50.00% (3 / 6)" in output
    assert "deleted: u2" in output and "not scored: u9" in output
    (tmp_path / "hyp").write_text("u9 多\n")
    assert "none of the ids" in refused(*NUNATAK, "score", tmp_path / "ref", tmp_path / "hyp")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no utterances"),
        ("a1 X\na1 Y\n", "hyp:2: the id a1 is also at"),
        ('{"id": "a1", "text": "X"}\nno\n', "hyp:2: not a JSON object"),
        ('{"id": "a1"}\n', "no column of hypotheses.*--hyp-column"),
        ("X (a1)\nY (a2)\nZ\n", r"hyp:3: this line is not `TEXT \(ID\)`"),
        ("{ X / Y } " * 13 + "(a1)\n", "hyp:1: the alternatives .* over 4,096 readings"),
        ("{ X / Y (a1)\n", "hyp:1: the braces do not pair up"),
        ("a1:\thyp=[open('x')]\n", "hyp:1: this is no line of a recogs file"),
        ("id,text\na1,X, Y\n", "hyp:2: this row cannot be read"),
        ("a1 1 0.0 0.5 X\na1 1 0.5 Y\n", "hyp:2: this line is not `FILE CHANNEL START"),
        ("a1 A s 2.0 1.0 X\n", "hyp:1: the segment ends before it starts"),
        # In each of these, the hypothesis could be mistaken for the reference.
        (
            jsonl({"id": "a1", "text": "X", "pred_text": "Z"}, {"id": "a2", "text": "Y"}),
            "hyp:2: this has no pred_text",
        ),
        (jsonl({"id": "a1", "text": "X", "whisper": "Z"}), "could be in text or whisper"),
        (jsonl({"id": "a1", "text": "X", "result": {"best": "Z"}}), "could be in text or result"),
        (jsonl({"id": "a1", "reference": "X"}), "no column of hypotheses"),
        (jsonl({"id": "a1", "hyps": ["X Y", "X Z"]}), "--hyp-column"),
        ("id,sentence,transcription\na1,X,Z\n", "could be in sentence or transcription"),
        ("id,text,text\na1,X,Z\n", "two columns are named text"),
        # None of these is Kaldi text.
        ("a1\tspk\tX\na2\tspk\tY\n", "hyp:1: this has over two columns"),
        ("a1|X|X\na2|Y|Y\n", "hyp:1: this has over two columns"),
        ("a1,X Y\na2,Y\n", "hyp:1: the format is not known"),
        ("the cat sat\non the mat\n", "--read-as lines"),
        ("1\n00:00:01,000 --> 00:00:02,000\nX\n", "hyp:2: the format is not known"),
        ("a1 0.00 1.50 X\na2 1.50 2.00 Y\n", "the lines hold times"),
        ("a1 1 0.0 0.5 X\na1 2 0.0 0.5 Y\n", "a1 has the channels 1, 2 here, and mixed"),
    ],
)
def test_bad_files_are_refused(scored, text, message):
    with pytest.raises(UserError, match=message):
        scored("a1 X\na2 Y\n", text)


@pytest.mark.parametrize("header", ["id\tspeaker", "Path,Duration", "utt_id;gender;age"])
def test_a_table_without_a_column_of_text_is_refused(scored, header):
    separator = re.search("[\t,;]", header)[0]
    with pytest.raises(UserError, match="hyp:1: the header names no column of text"):
        scored("a1 X\na2 Y\n", f"{header}\na1{separator}bob\na2{separator}ann\n")


def test_one_file_holds_both_sides_in_two_columns(tmp_path, capsys):
    def main(text, *flags):
        (tmp_path / "both").write_text(text)
        score.main([str(tmp_path / "both")] * 2 + list(flags))
        return capsys.readouterr().out

    columns = ["--ref-column", "sentence", "--hyp-column", "transcription"]
    assert "(1 / 2)" in main("id,sentence,transcription\na1,X Y,X Z\n", *columns)
    assert "(2 / 3)" in main("reference,prediction\nX Y,X Z\nW,\n")
    with pytest.raises(UserError, match="text would be both the references and the hypotheses"):
        main(jsonl({"id": "a1", "text": "X"}))


def test_lines_with_no_ids(scored):
    ref, hyp = "the cat sat\nmy dog ran off\nwe all left\n", "the cat sat\n{}\nwe all left\n"
    with pytest.raises(UserError, match=r"ref:1: .*--read-as lines"):
        scored(ref, hyp.format("my dog ran of"))
    assert counts(scored(ref, hyp.format("my dog ran of"), flags="--read-as lines")) == (1, 10)
    assert counts(scored(ref, hyp.format(""), flags="--read-as lines")) == (4, 10)
    assert counts(scored(ref, hyp.format("my dog ran of"), flags="--read-as kaldi")) == (1, 7)
    with pytest.raises(UserError, match=r"ref has 3 lines of text and .*hyp 2"):
        scored(ref, "the cat sat\nwe all left\n", flags="--read-as lines")


@pytest.mark.parametrize(
    ("ref", "hyp", "wanted"),
    [
        ("one X Y\ntwo Z\n", "X Y (one)\nW (two)\n", (1, 3)),
        ("X Y (one)\nZ (two)\n", "one X Y\ntwo W\n", (1, 3)),
        ("u1 1 2 3 4 5\nu2 1 2 3 4\n", "u1 1 2 3 4 6\nu2 1 2 3 4\n", (1, 9)),
        ("u1 X (Y)\n", "u1 X Y\n", (0, 2)),
        ("I (uh) know { um / uh / @ } and/or (u1)\n", "I know and or (u1)\n", (0, 5)),
        ("{ A / B } C D (U1)\n", "{ X / B;tag } { C D / CD / @ } (u1)\n", (0, 3)),
        ("天 {气/汽车} (啊) (u1)\n", "天汽车 (u1)\n", (0, 4)),
        (
            "r A 0 1 X\nr A * * <ALT_BEGIN>\nr A 1 1 UM\nr A * * <ALT>\nr A * * <ALT_END>\n",
            "r A 0.0 1.0 X\n",
            (0, 1),
        ),
    ],
)
def test_forms_that_look_alike_and_nists_syntax(scored, ref, hyp, wanted):
    assert counts(scored(ref, hyp)) == wanted


SEGMENTS = [(0, 2, "ann", "A B"), (2, 4, "bob", "C D"), (6, 8, "ann", "E")]
WORDS = [(0.2, "A"), (1.2, "B"), (2.2, "C"), (3.2, "X"), (6.5, "E")]


def nemo(key, texts):
    rows = [
        {"audio_filepath": "x/talk.wav", "duration": end - start, "speaker": who, key: text}
        | ({"offset": start} if start else {})
        for (start, end, who, _), text in zip(SEGMENTS, texts, strict=True)
    ]
    return jsonl(*rows[::-1])


def supervisions(offset):
    return [
        {"id": f"talk-{start}", "recording_id": "talk", "start": start - offset, "channel": 0}
        | {"duration": end - start, "speaker": who, "text": text}
        for start, end, who, text in SEGMENTS
    ]


SEGMENTED = {
    "stm": "".join(f"talk A {who} {a:.2f} {b:.2f} {text}\n" for a, b, who, text in SEGMENTS),
    "nemo": nemo("text", [text for *_, text in SEGMENTS]),
    "supervisions": jsonl(*supervisions(0)),
    "cut": jsonl(
        {"id": "c", "start": -1, "recording": {"id": "talk"}, "supervisions": supervisions(-1)}
    ),
    "table": "file;start;end;speaker;text\n"
    + "".join("talk.wav;{},0;{},0;{};{}\n".format(*row) for row in SEGMENTS),
}
HYPOTHESES = {
    "ctm": ("".join(f"talk 1 {start} 0.3 {word} 0.9\n" for start, word in WORDS), 3),
    "nemo": (nemo("pred_text", ["A B", "C X", "E"]), 3),
    "transcribe": (
        jsonl(
            {"path": "y/talk.mp3", "text": "A B C X E", "duration": 9, "fallback": False}
            | {"words": [{"text": word, "start": at, "end": at + 0.3} for at, word in WORDS]}
        ),
        3,
    ),
    "whole": ("talk.wav\tA B C X E\n", 1),
    "other segments": ("talk 1 x 0.0 3.0 A B C\ntalk 1 x 3.0 8.0 X E\n", 1),
}


@pytest.mark.parametrize("hyp", HYPOTHESES)
@pytest.mark.parametrize("ref", SEGMENTED)
def test_segments_pair_with_any_form(scored, ref, hyp):
    text, utterances = HYPOTHESES[hyp]
    result = scored(SEGMENTED[ref], text)
    assert (*counts(result), result["substitutions"], result["utterances"]) == (1, 5, 1, utterances)
    assert result["speakers"] == (2 if utterances == 3 else 1)
    assert result["missing"] == result["extra"] == []


def test_two_systems_are_scored_on_the_same_utterances(scored):
    result = scored(SEGMENTED["stm"], HYPOTHESES["ctm"][0], "talk A B C D E\n")
    assert result["paired"]["difference"] == -20 and result["paired"]["better"] == 1


def test_channels_are_scored_apart(scored):
    ref = "call A ann 0.0 1.0 YES\ncall B bob 0.0 1.0 NO WAY\n"
    rows = [{"path": "call.wav", "channel": n, "text": t} for n, t in enumerate(["YES", "NO"])]
    for hyp in (jsonl(*rows), "call.wav#1\tNO\ncall.wav#0\tYES\n", "call 2 0 1 NO\ncall 1 0 1 YES"):
        assert counts(scored(ref, hyp)) == (1, 3)
    assert scored(ref, "call B 0 1 YES\n")["errors"] == 3


def test_speakers_come_from_the_references_or_utt2spk(scored, tmp_path):
    def system(line, text):
        return "".join(line.format(f"s{n % 3}", n, text) + "\n" for n in range(30))

    def paired(line):
        return scored(system(line, "X"), system(line, "X"), system(line, "Y"))["paired"]

    assert paired("{}-{} {}")["significant"] is True
    known = [paired("{2} ({0}-{1})"), paired('{{"speaker": "{}", "id": "{}", "text": "{}"}}')]
    (tmp_path / "utt2spk").write_text(system("{0}-{1} {0}", ""))
    for test in [*known, paired("{}-{} {}")]:
        assert (test["speakers"], test["significant"], test["p_value"]) == (3, None, None)
    with pytest.raises(UserError, match="utt2spk has none of the ids"):
        scored("u1 X\n", "u1 X\n", flags=f"--utt2spk {tmp_path / 'utt2spk'}")


def random_nist_files(rng, form):
    """References with all of NIST's syntax, and hypotheses with many errors and many ties."""
    words = [f"W{n}" for n in range(6)]

    def reference():
        one, two = rng.sample(words, 2)
        special = [f"({one})", f"{{ {one} / {two} {one} }}", f"{{ {one} / @ }}"]
        return rng.choice(special) if rng.random() < 0.15 else one

    texts = [" ".join(reference() for _ in range(rng.randint(1, 12))) for _ in range(150)]
    heard = [rng.choices(words, k=rng.randint(0, 10)) for _ in texts]
    if form == "trn":
        return [
            "".join(f"{text} (s{n % 7}-{n})\n" for n, text in enumerate(side))
            for side in (texts, map(" ".join, heard))
        ]
    stm = ctm = ""
    for n, (text, own) in enumerate(zip(texts, heard, strict=True)):
        track, start = f"r{n // 50} {'AB'[n // 25 % 2]}", n % 25 * 10
        text = "IGNORE_TIME_SEGMENT_IN_SCORING" if n % 11 == 5 else text
        stm += f"{track} s{n % 7} {start + 1}.00 {start + rng.choice([6, 9, 13])}.00 <O> {text}\n"
        ctm += "".join(f"{track} {start + i}.10 0.50 {word}\n" for i, word in enumerate(own))
    return stm, ctm


@pytest.mark.parametrize("forms", [("trn", "trn"), ("stm", "ctm")])
@pytest.mark.parametrize("seed", range(3))
def test_the_counts_are_sclites(scored, tmp_path, need, forms, seed):
    need(shutil.which("sctk"), "NIST's sclite is not installed; Debian's package is sctk")
    files = random_nist_files(random.Random(seed), forms[0])
    result = scored(*files)
    for name, text in zip(("ref", "hyp"), files, strict=True):
        (tmp_path / name).write_text(text)
    flags = ["-r", tmp_path / "ref", forms[0], "-h", tmp_path / "hyp", forms[1], "-i", "rm", "-D"]
    report = run("sctk", "sclite", *flags, "-o", "rsum", "stdout")
    sums = re.findall(r"\d+", re.search(r"\| Sum .*", report)[0])
    keys = ("utterances", "ref_length", None, "substitutions", "deletions", "insertions", "errors")
    theirs = {key: int(count) for key, count in zip(keys, sums, strict=False) if key}
    assert {key: result[key] for key in theirs} == theirs and result["speakers"] == 7


def test_each_form_has_the_costs_of_its_own_tool(scored):
    """sclite prefers three deletions and three insertions to five substitutions."""
    ref, hyp = "A B C X Y", "X Y D E F"
    assert scored(f"u1 {ref}", f"u1 {hyp}")["errors"] == 5
    assert scored(f"{ref} (u1)", f"u1 {hyp}")["errors"] == 6
    assert scored(f"{ref} (u1)", f"u1 {hyp}", flags="--alignment edit-distance")["errors"] == 5


@pytest.mark.parametrize("length", [0, 1, 7, 64, 65, 300])
def test_the_alignment_has_the_fewest_errors(length):
    rng = random.Random(length)
    for _ in range(10):
        ref, hyp = rng.choices("ABC", k=length), rng.choices("ABC", k=rng.randint(0, length + 9))
        pairs = best_pairs(ref, hyp, EDIT_DISTANCE)
        assert [r for r, _ in pairs if r] == ref and [h for _, h in pairs if h] == hyp
        fewest = sum(r != h for r, h in kaldialign.align(ref, hyp, "*"))
        assert sum(r != h for r, h in pairs) == fewest


def test_a_long_cell_is_scored_in_linear_memory(scored, monkeypatch):
    words = [f"{'W' * 40}{n}" for n in range(4000)]
    ref, hyp = (f"id,text\nu1,{' '.join(side)}\n" for side in (words, words[:9] + words[11:]))
    scored("u1 X", "u1 X")  # This imports what scoring needs.
    monkeypatch.delattr(kaldialign, "align")  # Its table would be outside Python's count.
    tracemalloc.start()
    result = scored(ref, hyp)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts(result) == (2, 4000) and peak < 8e6  # A byte for each cell would be 16e6.


def test_a_language_makes_digits_equal_their_words(scored):
    texts = "a1 MISTER HALL PAID FIVE DOLLARS\n", "a1 Mr. Hall paid $5.\n"
    assert counts(scored(*texts)) == (3, 5)
    result = scored(*texts, flags="--language English")
    assert counts(result) == (0, 5) and "spelled out in en" in result["text_rule"]
    for flags, message in [("klingon", "Give a code"), ("en --punctuation keep", "no effect")]:
        with pytest.raises(UserError, match=message):
            scored(*texts, flags=f"--language {flags}")
