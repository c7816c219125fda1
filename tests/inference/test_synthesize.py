"""`nunatak synthesize`, with an untrained model."""

import io
from contextlib import redirect_stdout

import numpy as np
import pytest
import soundfile

from nunatak.cli import synthesize, transcribe
from nunatak.errors import UserError
from support.fast_paths import make_task
from support.tts_helpers import make_tts_task, save_task


@pytest.fixture
def say(tmp_path, monkeypatch):
    """Returns the printed rows."""
    monkeypatch.chdir(tmp_path)
    save_task(make_tts_task(prenet_dropout=0.5), tmp_path / "model.pt")

    def call(*flags, stops=True):
        common = ["--gate-threshold", 0 if stops else 1]
        common += ["--griffin-lim-iterations", 2]
        common += [] if "--checkpoint" in flags else ["--checkpoint", "model.pt"]
        with redirect_stdout(io.TextIOWrapper(io.BytesIO())) as printed:
            assert synthesize.main([str(word) for word in (*common, *flags)]) == 0
        return [row.split("\t") for row in printed.buffer.getvalue().decode().splitlines()]

    return call


def test_text_becomes_16_bit_pcm_and_fails_if_it_is_cut_off(say, tmp_path):
    flags = ["--text", "None", "--output", "new/a.wav", "--max-seconds", 0.5]
    assert say(*flags) == [[str(tmp_path / "new/a.wav"), "None"]]
    with pytest.raises(UserError, match=r"--text: .*a\.wav is cut off at 0.5 s\n.*--max-seconds"):
        say(*flags, stops=False)
    info = soundfile.info(tmp_path / "new/a.wav")
    assert (info.format, info.subtype, info.channels, info.samplerate) == (
        "WAV",
        "PCM_16",
        1,
        22050,
    )
    assert 0.45 < info.duration <= 0.5


def test_only_our_own_speech_is_replaced_or_removed(say, tmp_path):
    flags = ["--text-file", "lines.txt", "--output", "out"]
    (tmp_path / "lines.txt").write_text("a\nb\nc")
    say(*flags, "--save-mel", "true")
    (recording := tmp_path / "out/00003.wav").write_bytes(b"a recording")
    with pytest.raises(UserError, match=r"00003\.wav would be replaced.*--overwrite true"):
        say(*flags)
    (tmp_path / "lines.txt").write_text("a")
    say(*flags)
    assert sorted(path.name for path in tmp_path.glob("out/0*")) == ["00001.wav", "00003.wav"]
    assert recording.read_bytes() == b"a recording"
    say("--text", "a", "--output", recording, "--overwrite", "true")
    assert soundfile.info(recording).frames


def test_default_cap_grows_with_the_text(say, tmp_path):
    for text in ("a", "a" * 40):
        with pytest.raises(UserError, match="cut off"):
            say("--text", text, "--output", "a.wav", stops=False)
        wanted = 1 + 2 * 1.5 * len(text) * 256 / 22050
        assert soundfile.info(tmp_path / "a.wav").duration == pytest.approx(wanted, abs=0.05)


def test_lines_keep_their_order_and_sound_as_they_do_alone(say, tmp_path):
    texts = ["A fox.", "The\tquick brown 2 dogs", "Twice"]
    (tmp_path / "lines.txt").write_bytes("\r\n \r\n".join(texts).encode("utf-8-sig"))
    flags = ["--text-file", "lines.txt", "--output", "out", "--batch-size", 2, "--save-mel", "1"]
    rows = say(*flags)
    with pytest.raises(UserError, match="did not stop in 3 of 3"):  # Long speech shows more.
        say(*flags, stops=False)
    for number, text in enumerate(texts, 1):
        path = tmp_path / f"out/{number:05}.wav"
        assert rows[number - 1] == [str(path), text.replace("\t", " ")]
        alone = ["--output", "alone.wav", "--save-mel", "true", "--use-cache", "false"]
        with pytest.raises(UserError, match="cut off"):
            say("--text", text, *alone, stops=False)
        frames = np.load(path.with_suffix(".npy"))
        np.testing.assert_allclose(frames, np.load(tmp_path / "alone.npy"), atol=1e-4)
        assert soundfile.info(path).frames == len(frames) * 256 - 1


def test_seed_decides_the_dropout(say, tmp_path):
    sounds = []
    for seed in (1, 1, 2):
        say("--text", "fox", "--output", "a.wav", "--use-prenet-dropout", "true", "--seed", seed)
        sounds.append((tmp_path / "a.wav").read_bytes())
    assert sounds[0] == sounds[1] != sounds[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", ""], "the text is empty"),
        (["--text", " ., \n"], "has no word"),
        (["--text", "猫", "--unknown", "skip"], "has no word"),
        (["--text", "a 猫?"], r"'猫' \(U\+732B .*'\?' \(U\+003F QUESTION MARK\).*--unknown skip"),
        (["--text", "a\udcff"], r"U\+DCFF"),
        (["--text", "a" * 61], "too long: 61 tokens, over the limit of 60.*--max-tokens"),
        (["--text", "abc", "--max-tokens", 2], "over the limit of 2"),
        (["--text", "9" * 10_001], "over the limit of 10,000"),
        (["--text", "a", "--output", "a.mp3"], "must name a WAV file"),
        (["--text", "a", "--text-file", "lines.txt"], "not both"),
        (["--text", "a", "--seed", 1], "no effect"),
        (["--text", "a", "--checkpoint", "gone.pt"], "no such checkpoint"),
        (["--text-file", "lines.txt"], "must name a folder"),
        (["--text-file", "gone.txt", "--output", "out"], "gone.txt: cannot be read"),
        ([], "give the input with"),
    ],
)
def test_bad_input_writes_nothing(say, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        say(*flags, *([] if "--output" in flags else ["--output", "a.wav"]))
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_all_bad_lines_are_named_before_any_is_spoken(say, tmp_path):
    (tmp_path / "lines.txt").write_text("\n")
    with pytest.raises(UserError, match="is empty"):
        say("--text-file", "lines.txt", "--output", "out")
    (tmp_path / "lines.txt").write_text("fine\n\nbad!\nfine\n...\n")
    with pytest.raises(
        UserError, match=r"2 of 4 lines.*\n.*txt:3: unknown.*\n.*txt:5: the text is"
    ):
        say("--text-file", "lines.txt", "--output", "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("voice", "text"), [("", "a fox ☺"), ("en-us", "measure")])
def test_unknown_symbols_can_be_skipped(say, tmp_path, capsys, voice, text):
    save_task(make_tts_task(voice), tmp_path / "model.pt")
    with pytest.raises(UserError, match="unknown phonemes.*'ɛ'" if voice else "'☺'"):
        say("--text", text, "--output", "a.wav")
    say("--text", text, "--output", "a.wav", "--unknown", "skip")
    assert "Skipped." in capsys.readouterr().err and (tmp_path / "a.wav").is_file()


def test_each_task_refuses_the_others_checkpoint(say, tmp_path):
    say("--text", "a", "--output", "a.wav")
    with pytest.raises(UserError, match="tts model, which is no ASR model"):
        transcribe.main(["--checkpoint", "model.pt", "a.wav"])
    save_task(make_task(), tmp_path / "model.pt")
    with pytest.raises(UserError, match="ctc model, which is no TTS model"):
        say("--text", "a", "--output", "a.wav")
