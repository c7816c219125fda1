"""Whisper as a recogniser: a random one for the mechanics, and whisper-tiny on real speech."""

import json
import logging

import kaldialign
import numpy as np
import pytest
import soundfile
import torch
import transformers

from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.cli import align, transcribe
from nunatak.errors import UserError
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.tasks.asr.task import AsrTask
from nunatak.text.spoken import spoken_form
from support.whispers import CLIPS, as_tuned, save_whisper, talker

TINY, RATE = "openai/whisper-tiny", 16000


@pytest.fixture(params=["untouched", "tuned"])
def model(request, tmp_path, private_cache):
    folder = talker(tmp_path / "model")
    return as_tuned(folder, ["de"]) if request.param == "tuned" else folder


@pytest.mark.parametrize("samples", [500, 40001, 479_000, 480_000])
@torch.no_grad()
def test_logits_equal_those_of_transformers(tmp_path, private_cache, samples):
    folder, clip = save_whisper(tmp_path / "model"), np.resize(np.trim_zeros(CLIPS[1]), samples)
    clip[-400:] = 0  # transformers mirrors the end of the 30 s, where we take silence.
    task, tokens = AsrTask.from_checkpoint(local_checkpoint(folder)).eval(), torch.arange(9)[None]
    features = torch.from_numpy(task.features.extract(clip - clip.mean()))[None]
    hidden, _ = task.model.encoder(features, torch.tensor([features.size(1)]))
    decoder = task.model.decoder
    ours = decoder.logits(decoder(tokens, hidden, None))
    inputs = transformers.WhisperFeatureExtractor()(clip, sampling_rate=RATE, return_tensors="pt")
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    wanted = theirs(**inputs, decoder_input_ids=tokens).logits
    assert (ours - wanted).norm() < 0.01 * wanted.norm()
    cache = decoder.start(hidden, None)
    steps = [decoder.step(part, cache) for part in tokens.split([4, 1, 1, 1, 1, 1], dim=1)]
    torch.testing.assert_close(decoder.logits(torch.cat(steps, dim=1)), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"method": "whisper-beam-search", "nbest": 3}])
def test_nothing_depends_on_the_batch(model, options):
    clips = [*CLIPS, CLIPS[0][:9000], np.tile(CLIPS[1], 8), CLIPS[1][:100]]
    recognizer = Recognizer(model, **options)
    for clip, together in zip(clips, recognizer.transcribe_all(clips, RATE), strict=True):
        alone = recognizer.transcribe(clip, RATE)
        assert (alone.text, alone.nbest) == (together.text, together.nbest)
        assert (alone.language, alone.to_srt()) == (together.language, together.to_srt())
        assert "".join(word.text for word in alone.words) == alone.text.replace(" ", "")
        assert all(0 <= word.start <= word.end <= alone.duration for word in alone.words)


def test_a_model_that_never_ends_writes_no_loop(tmp_path, private_cache):
    recognizer = Recognizer(save_whisper(tmp_path / "model", max_tokens=64))
    assert len(recognizer.transcribe(CLIPS[1], RATE).text) < 200


@pytest.mark.parametrize(
    ("is_multilingual", "language", "message"),
    [(True, "germn", "Did you mean german"), (True, "fr", "de en zh"), (False, "de", "only en")],
)
def test_an_unknown_language_is_refused(
    tmp_path, private_cache, is_multilingual, language, message
):
    folder = save_whisper(tmp_path / "model", is_multilingual=is_multilingual)
    with pytest.raises(UserError, match=message):
        Recognizer(folder, language=language)


def test_what_needs_ctc_is_refused(tmp_path, private_cache):
    folder = save_whisper(tmp_path / "model")
    with pytest.raises(UserError, match=r"no CTC output.*whisper-beam-search"):
        Recognizer(folder, method="ctc-beam-search")
    soundfile.write(tmp_path / "a.wav", CLIPS[0], RATE)
    (tmp_path / "a.txt").write_text("some words")
    flags = ["--audio", tmp_path / "a.wav", "--text", tmp_path / "a.txt", "--checkpoint", folder]
    with pytest.raises(UserError, match="Use a CTC model"):
        align.main([*map(str, flags), "--output-dir", str(tmp_path / "out")])


def test_another_model_takes_no_language(trained):
    with pytest.raises(UserError, match=r"is no Whisper.*--language"):
        Recognizer(trained / "exp/best-valid-loss.pt", language="en")


@pytest.fixture
def sentences(real_data):
    """Eight clips of LJSpeech, 50 s in all, with their texts."""
    root = real_data / "LJSpeech-1.1"
    rows = [line.split("|") for line in (root / "metadata.csv").read_text().splitlines()[:8]]
    return [(read_audio(next(root.glob(f"wavs/{row[0]}.*")), RATE), row[-1]) for row in rows]


def wer(reference, hypothesis):
    words = [spoken_form(text, "en").split() for text in (reference, hypothesis)]
    return kaldialign.edit_distance(*words)["err_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("beam_size", [1, 3])
def test_real_speech_gets_the_text_of_transformers(sentences, beam_size):
    clips = [clip for clip, _ in sentences[:2]]
    search = {"method": "whisper-beam-search", "beam_size": beam_size} if beam_size > 1 else {}
    found = list(Recognizer(TINY, **search).transcribe_all(clips, RATE))
    pipeline = transformers.pipeline("automatic-speech-recognition", TINY)
    wanted = pipeline(clips, generate_kwargs={"num_beams": beam_size, "language": "en"})
    for ours, theirs in zip(found, wanted, strict=True):
        # Its beam search stops by another rule, which may move a comma.
        assert wer(theirs["text"], ours.text) == 0
        assert beam_size > 1 or ours.text == theirs["text"].strip()
    assert [each.language for each in found] == ["en", "en"]


@pytest.mark.slow
def test_a_long_recording_keeps_its_words_out_of_its_silences(sentences, tmp_path, capsys):
    gaps = [1, 1, 45, 1, 1, 20, 1, 1]  # The third is longer than a segment.
    pairs = zip(sentences, gaps, strict=True)
    parts = [part for (clip, _), gap in pairs for part in (clip, np.zeros(RATE * gap))]
    soundfile.write(tmp_path / "talk.wav", np.concatenate(parts), RATE)
    flags = ["--checkpoint", TINY, "--format", "jsonl", str(tmp_path / "talk.wav")]
    assert transcribe.main(flags) == 0
    record = json.loads(capsys.readouterr().out)
    assert wer(" ".join(text for _, text in sentences), record["text"]) < 0.12
    assert not record["text"].islower() and "," in record["text"]
    edges = np.cumsum([len(part) / RATE for part in parts])
    middles = [(word["start"] + word["end"]) / 2 for word in record["words"]]
    places = np.searchsorted(edges, middles)  # Even places are speech.
    assert [w for w, place in zip(record["words"], places, strict=True) if place % 2] == []
    for number, (_, text) in enumerate(sentences):
        assert abs(np.sum(places == 2 * number) - len(text.split())) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("language", ["auto", "en"])
def test_silence_noise_and_music_give_no_text(language):
    rng, time = np.random.default_rng(0), np.arange(12 * RATE) / RATE
    pitch = 220 * 2 ** (rng.choice([0, 2, 4, 7, 9, 12], 48).repeat(RATE // 4) / 12)
    melody = sum(np.sin(2 * np.pi * k * pitch * time) / k for k in (1, 2, 3, 4))
    clips = [0 * time, rng.normal(0, 1e-3, RATE), rng.normal(0, 0.1, 5 * RATE)]
    clips += [0.1 * np.sin(2 * np.pi * 50 * time), 0.2 * melody * np.exp(-8 * (time % 0.25))]
    found = Recognizer(TINY, language=language).transcribe_all(map(np.float32, clips), RATE)
    assert [(each.text, each.words) for each in found] == [("", ())] * len(clips)


@pytest.mark.slow
def test_a_wrong_language_gets_a_warning(sentences, caplog):
    with caplog.at_level(logging.WARNING):
        Recognizer(TINY, language="german").transcribe(sentences[0][0], RATE)
    assert "set to de, but some of the speech sounds like en" in caplog.text
