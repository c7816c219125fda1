"""The forms in which `nunatak align` takes a text, and those that it refuses."""

import random

import pytest

from nunatak.errors import UserError
from nunatak.inference.align.inputs.text import as_written, read_written


def written(tmp_path, text):
    (tmp_path / "text.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_written(tmp_path / "text.txt")


PROSE = "He said: “It's 5 o'clock — or\nnearly.” Nobody came\n\nThe end."
SRT = (
    "1\n00:00:01,000 --> 00:00:02,000\n<i>He said: “It's\n5 o'clock — or nearly.”</i>\n\n"
    "2\n00:00:03,000 --> 00:00:04,000\n{\\an8}Nobody came\n"
    "3\n00:00:05,000 --> 00:00:06,000\nThe end.\n"
)
VTT = (
    "WEBVTT - a title\n\nNOTE nobody says this\n\nSTYLE\n::cue { color: red }\n\nfirst\n"
    "00:01.000 --> 00:02.000 align:start\n<v Ann>He <00:01.200>said: “It&#39;s 5 o'clock — or\n"
    "nearly.” Nobody came</v>\n\nNOTE\nnor this\n\n00:05.000 --> 00:06.000\nThe end.\n"
)


@pytest.mark.parametrize("text", [PROSE, SRT, VTT])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
    ],
)
def test_every_form_of_a_text_gives_the_same_words(tmp_path, text, save):
    words = written(tmp_path, save(text))
    assert as_written(words) == " ".join(PROSE.split())
    assert [word.text for word in words if word.ends_sentence] == ["nearly.”", "came", "end."]


@pytest.mark.parametrize("seed", range(30))
def test_reading_loses_no_sign_of_a_line(tmp_path, seed):
    line = "a" + "".join(random.Random(seed).choices("ab1 -—.「」，今天ก้(“…/$", k=60))
    assert as_written(written(tmp_path, line)) == " ".join(line.split())


@pytest.mark.parametrize("text", ["", " \n\n* * *\n", "WEBVTT\n\n00:01.000 --> 00:02.000\n♪\n"])
def test_a_text_without_words_is_refused(tmp_path, text):
    with pytest.raises(UserError, match=r"text\.txt holds no words"):
        written(tmp_path, text)


def vtt(*cues):
    times = (f"00:00:{n:02}.000 --> 00:00:{n + 1:02}.000 position:0%" for n in range(len(cues)))
    return "WEBVTT\nKind: captions\n\n" + "".join(map("{}\n{}\n\n".format, times, cues))


def textgrid(tiers, *, is_short=False):
    def fields(**values):
        return "".join(f"{'' if is_short else f'    {k} = '}{v} \n" for k, v in values.items())

    text = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n' + fields(xmin=0, xmax=9.5)
    text += "<exists>\n" if is_short else "tiers? <exists>\n"
    text += fields(size=len(tiers) + 1) + "item []:\n" * (not is_short)
    text += fields(kind='"TextTier"', name='"bell"', xmin=0, xmax=9.5, size=1, at=2, mark='"ding"')
    for name, labels in tiers.items():
        text += fields(kind='"IntervalTier"', name=f'"{name}"', xmin=0, xmax=9.5, size=len(labels))
        for n, label in enumerate(labels):
            text += f"intervals [{n + 1}]:\n" * (not is_short)
            text += fields(xmin=n / 2, xmax=(n + 1) / 2, text='"' + label.replace('"', '""') + '"')
    return text


TEXT = 'we said "no" no and then left'
A, B, C = 'we said "no"', "no and", "then left"
WORDS = TEXT.split()
FORMS = {
    "YouTube": vtt(
        ' \nwe<00:00:00.300><c> said</c><c> "no"</c>', f"{A}\n ", f"{A}\n{B}", B, f"{B}\n{C}"
    ),
    "roll-up": vtt(A, f"{A}\n{B}", f"{A}\n{B}\n{C}", f"{B}\n{C}", C),
    "word by word": vtt(*(" ".join(WORDS[:n]) for n in range(1, 8))),
    "a speaker's own repeat": vtt("we said", '"no"', "no", "and then left"),
    "spaced SRT": f"1\n\n0:00:01,5 --> 0:00:02,0\n\n{A}\n\n\n\n"
    f"2\n\n0:00:02,0-->0:00:03,0\n\n{B}\n\n{C}",
    "text above SRT": f"we\n1\n00:00:01,000 --> 00:00:02,000\n{TEXT[3:]}",
    "SBV": f"0:00:01.000,0:00:02.000\n{A}\n\n0:00:02.000,0:00:03.000\n{B}\n{C}",
    "LRC": f"[ti:A song]\n[00:01.00]{A}\n[00:05.00] {C}\n[00:03.00]no <00:03.50>and\n[00:09.00]",
    "ASS": (
        "[Script Info]\nTitle: A film\n\n[Events]\nFormat: Layer, Start, End, Name, Text\n"
        f"Dialogue: 0,0:00:03.00,0:00:04.00,Ann,{B}\\N{{\\i1}}{C}\n"
        "Comment: 0,0:00:01.00,0:00:02.00,,x\n"
        + f"Dialogue: 0,0:00:01.00,0:00:02.00,Bo,{A}{{a remark}}\n"
        * 2
    ),
    "Audacity": f"0.5\t1.25\t{A}\n\\\t100.0\t200.0\n1.5\t3\t{B} {C}",
    "HTK": "".join(f"{n}00000 {n + 1}00000 {w}\n" for n, w in enumerate(["sil", *WORDS], 1)),
    "Whisper's table": f"start\tend\ttext\n0\t1200\t{A}\n1200\t3000\t{B} {C}",
    "Whisper's log": f"[00:00.000 --> 00:01.200]  {A}\n[00:01.200 --> 00:03.000]  {B} {C}",
    "TextGrid": textgrid({"phones": list("wised"), "words": ["", *WORDS, "sp"]}),
    "short TextGrid": textgrid({"words": WORDS, "utterance": [A, f"{B}\n{C}"]}, is_short=True),
    "two speakers": textgrid({"Ann": [A, "", C], "Bo": ["", B, ""], "translation": ["wir"]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_subtitles_and_annotations_give_their_spoken_text(tmp_path, form):
    assert as_written(written(tmp_path, FORMS[form])) == TEXT


def test_a_chant_is_not_taken_for_rolling_captions(tmp_path):
    assert as_written(written(tmp_path, vtt("go", "go", "go"))) == "go go go"


def test_a_tier_of_words_ends_sentences_only_at_pauses(tmp_path):
    words = written(tmp_path, textgrid({"words": ["we", "left", "", "", "they", "came"]}))
    assert [word.text for word in words if word.ends_sentence] == ["left", "came"]


@pytest.mark.parametrize(
    "text",
    [
        vtt("<ruby>漢字<rt>かんじ</rt></ruby>を<ruby>読<rp>(</rp><rt>よ</ruby>む"),
        "<ruby>漢<rt>かん</rt>字<rt>じ</rt></ruby>を読む",
        "｜漢字《かんじ》を読《よ》む［＃「む」に傍点］",
    ],
)
def test_ruby_readings_are_left_out(tmp_path, text):
    assert as_written(written(tmp_path, text)) == "漢字を読む"


@pytest.mark.parametrize(
    "line",
    [
        "10:30 --> coffee break",
        "10:30 --> 11:00",
        "12\tIn the beginning\n13\tAnd then",
        "[00:00:35] Ann: x = 2, or 1,5",
        "Ann:\tyes, 3,000,000 of them\nBo:\tno",
        "COVID-19 came\nmid-1990s it was",
    ],
)
def test_prose_with_an_odd_line_is_prose(tmp_path, line):
    text = f"{A}\n{line}\n{B}"
    assert as_written(written(tmp_path, text)) == " ".join(text.split())


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ('<?xml version="1.0"?>\n<ANNOTATION_DOCUMENT>we left</ANNOTATION_DOCUMENT>', "XML"),
        ("<p>we left</p>\n<p>they came</p>", "XML"),
        ('{\n  "text": "we left"\n}', "JSON"),
        ('[{"start": 0, "text": "we left"}]', "JSON"),
        (r"{\rtf1\ansi we left}", "RTF"),
        ("@UTF8\n@Begin\n*CHI:\twe left .", "CHAT"),
        ("talk 1 0.10 0.30 we\ntalk 1 0.40 0.30 left", "CTM"),
        (";; a note\ntalk A ann 0.0 1.5 <o,f0> we left\ntalk A bo 1.5 3.0 they came", "STM"),
        ("{10}{50}we left\n{60}{90}they came", "timed text"),
        ("start,end,text\n0.0,1.5,we left\n1.5,3,they came", "table"),
        ("speaker\tstart\ttext\nAnn\t0\twe left", "table"),
        ("LJ001-0001|we left|we left", "table"),
        ("84-121123-0000 WE LEFT\n84-121123-0001 THEY CAME", "ids"),
        ("utt1 we left\nutt2 they came", "ids"),
        ("we left (ann_01)\nthey came (ann_02)", "ids"),
        ("- text: we left\n  start: 0.0\n  end: 1.5", "settings"),
        (textgrid({"one": [A, B], "two": ["wir", "und"]}), "which of the tiers 'one', 'two'"),
        (textgrid({"phones": ["w", "i"]}), "which of the tiers"),
        (textgrid({"words": WORDS})[:-60], "not a whole TextGrid"),
    ],
)
def test_other_forms_are_refused(tmp_path, text, form):
    with pytest.raises(UserError, match=rf"text\.txt.*{form}"):
        written(tmp_path, text)
