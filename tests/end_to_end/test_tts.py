"""The ljspeech recipe on 32 real clips."""

import base64
import re
import shutil
import signal

import lhotse
import pytest
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from forked import Ranks
from helpers import NUNATAK, ROOT, cuts_by_epoch, last_checkpoint, refused, run, same_weights
from nunatak.audio.io import read_audio
from nunatak.audio.mel import MelConfig
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import WorkDir
from nunatak.errors import EXIT_UNFINISHED, UserError
from nunatak.files import read_records
from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
from nunatak.recipe.find import load_datamodule
from nunatak.recipe.scripts import synthesize_main
from nunatak.runtime.checkpoints.file import load_checkpoint
from support import faults
from support.tts_helpers import MICRO_TTS, TTS_RECIPE

pytestmark = pytest.mark.slow

STEPS = 120


def run_flags(work):
    flags = ["--recipe", "ljspeech", "--work-dir", work, "--config", MICRO_TTS, "--world-size", 2]
    train = ["--max-steps", STEPS, "--valid-interval", STEPS // 2, "--log-interval", 10]
    train += ["--dropout", 0, "--prenet-dropout", 0.1]
    return [*flags, "--", *train, "--tensorboard", "true", "--wandb", "true"]


@pytest.fixture(scope="session")
def spoken(build_once, real_data):
    """A work folder after stages 0 to 4, with two spawned ranks."""

    def build(work):
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        offline |= dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), work)
        corpus = ["--corpus-dir", real_data / "LJSpeech-1.1"]
        run(ROOT / "run.sh", *corpus, *run_flags(work), env=offline)

    return build_once("spoken", build)


@pytest.fixture
def tts_work(spoken, tmp_path):
    shutil.copytree(spoken / "data", tmp_path / "work/data")
    return tmp_path / "work"


def ranks(work, *flags, **options):
    return Ranks(work, "--config", MICRO_TTS, *flags, recipe=TTS_RECIPE, **options)


def cuts_of(work, part):
    return list(read_manifest(work / f"data/fbank/ljspeech_cuts_{part}.jsonl.gz"))


def test_preparation_splits_normalises_and_keeps_the_rate(spoken):
    train, valid = (cuts_of(spoken, part) for part in ("train", "valid"))
    texts = {cut["id"]: cut_text(cut) for cut in train + valid}
    assert (len(train), len(valid), len(texts)) == (29, 3, 32)
    assert texts["LJ001-0007"].endswith('"forty-two line bible" of about fourteen fifty-five,')
    cuts = lhotse.load_manifest(spoken / "data/fbank/ljspeech_cuts_valid.jsonl.gz")
    lhotse.validate(cuts, read_data=True)
    for cut in cuts:
        assert cut.features.sampling_rate == 22050
        wanted = MelConfig().extract(cut.load_audio()[0])
        assert abs(cut.load_features() - wanted).max() < 0.02  # lilcom's rounding


def test_two_ranks_halve_the_loss_at_a_scaled_rate_and_keep_the_best(spoken):
    metrics = read_records(spoken / "exp/metrics.jsonl")
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 2
    assert metrics[0]["lr"] == pytest.approx(0.01 * 2**0.5 / 5, rel=0.01)
    best = min((m for m in metrics if "valid_loss" in m), key=lambda m: m["valid_loss"])
    assert load_checkpoint(spoken / "exp/best-valid-loss.pt")["step"] == best["step"]
    assert best["valid_utterances"] == 3
    train_ids = sorted(cut["id"] for cut in cuts_of(spoken, "train"))
    assert sorted(cuts_by_epoch(spoken / "exp")[1]) == train_ids


def test_each_validation_reaches_tensorboard_wandb_and_the_report(spoken):
    exp, steps = spoken / "exp", [STEPS // 2, STEPS]
    events = EventAccumulator(str(exp / "tensorboard")).Reload()
    for name in ("spectrogram", "gate", "alignment"):
        assert [image.step for image in events.Images(f"valid/{name}")] == steps
    assert [(a.step, a.sample_rate) for a in events.Audio("valid/audio")] == [
        (step, 22050) for step in steps
    ]
    (media,) = exp.glob("wandb/offline-run-*/files/media")
    assert (len([*media.rglob("*.png")]), len([*media.rglob("*.wav")])) == (6, 2)
    page = (exp / "report.html").read_text()
    shown = {base64.b64decode(data) for data in re.findall(r';base64,([^"]+)"', page)}
    files = [*exp.glob("media/step-*"), *exp.glob("synthesis/valid*/*.wav")]
    assert len(files) == 8 + 6 and all(path.read_bytes() in shown for path in files)


def test_stage_4_speaks_the_held_out_sentences_once(spoken):
    folder = spoken / "exp/synthesis"
    rows, (result,) = (read_records(folder / name) for name in ("valid.jsonl", "results.jsonl"))
    assert [row["id"] for row in rows] == [cut["id"] for cut in cuts_of(spoken, "valid")]
    assert result["stopped"] == sum(row["stopped"] for row in rows)
    for row in rows:
        assert soundfile.info(folder / row["audio"]).duration == pytest.approx(row["seconds"])
    again = run(ROOT / "run.sh", "--stage", 4, *run_flags(spoken))
    assert "Synthesised already" in again and f"stopped {result['stopped']} of 3" in again
    assert "only recognisers" in refused(ROOT / "run.sh", "--stop-stage", 5, *run_flags(spoken))


def test_command_and_script_say_the_same(spoken, tmp_path):
    text = ["--text", "Printing in 1455.", "--gate-threshold", "0", "--output"]
    checkpoint = spoken / "exp/best-valid-loss.pt"
    run(*NUNATAK, "synthesize", "--checkpoint", checkpoint, *text, "a.wav", cwd=tmp_path)
    flags = ["--work-dir", str(spoken), *text, str(tmp_path / "b.wav")]
    synthesize_main(load_datamodule(TTS_RECIPE), None, flags)
    assert (tmp_path / "a.wav").read_bytes() == (tmp_path / "b.wav").read_bytes()


def test_ctrl_c_and_a_kill_resume_to_the_same_bits(tts_work):
    flags = ["--max-steps", 12, "--valid-interval", 8, "--save-every-n", 4, "--num-workers", 1]
    exp, unbroken = tts_work / "exp", tts_work / "unbroken"
    ranks(tts_work, *flags, "--exp-dir", unbroken).succeed()
    stopped = ranks(tts_work, *flags, faults={1: faults.signal_at_step(2, signal.SIGINT)})
    assert stopped.wait() == [EXIT_UNFINISHED] * 2 and last_checkpoint(exp)["step"] == 3
    kill = faults.killed_while_saving("best-valid-loss.pt", "writing")
    assert ranks(tts_work, *flags, faults={0: kill}).wait([0]) == [-signal.SIGKILL]
    assert "Step 8," in (exp / "report.html").read_text()  # written during training
    assert "at step 4" in ranks(tts_work, *flags).succeed()
    assert same_weights(exp, unbroken) and cuts_by_epoch(exp) == cuts_by_epoch(unbroken)
    assert read_records(exp / "media.jsonl") == read_records(unbroken / "media.jsonl")
    for path in unbroken.glob("media/step-*"):
        assert path.read_bytes() == (exp / "media" / path.name).read_bytes()
    message = ranks(tts_work, "--max-steps", 20, "--reduction-factor", 4, world=1).fail()[0]
    assert "--reduction-factor 4 (was 8)" in message


def test_phonemes_train_and_speak(tts_work, tmp_path):
    run(TTS_RECIPE / "prepare.sh", "--work-dir", tts_work, "--stage", 2, "--units", "phone")
    ranks(tts_work, "--max-steps", 2, "--num-workers", 1, world=1).succeed()
    assert "ð" in last_checkpoint(tts_work / "exp")["tokenizer"]["symbols"]
    flags = ["--work-dir", str(tts_work), "--text", "The book.", "--output", f"{tmp_path}/a.wav"]
    synthesize_main(load_datamodule(TTS_RECIPE), None, [*flags, "--gate-threshold", "0"])
    assert soundfile.info(tmp_path / "a.wav").frames > 0
    output = refused(
        TTS_RECIPE / "prepare.sh", "--work-dir", tts_work, "--stage=2", "--split-seed=1"
    )
    assert "not prepared with --split-seed 1" in output


def test_other_rate_a_test_table_and_faults_in_the_corpus(real_data, tmp_path):
    corpus, work = tmp_path / "corpus", WorkDir(tmp_path)
    (corpus / "wavs").mkdir(parents=True)
    samples = read_audio(real_data / "LJSpeech-1.1/wavs/LJ001-0002.wav", 16000)
    for name, rate in {"a": 8000, "b": 16000, "c": 16000, "unlisted": 16000}.items():
        soundfile.write(corpus / f"wavs/{name}.wav", samples, rate)
    module = load_datamodule(TTS_RECIPE)()

    def prepare(metadata, test="c|Three\n"):
        (corpus / "metadata.csv").write_text(metadata), (corpus / "test.csv").write_text(test)
        prepare_manifests(module, corpus, (), work.manifests, StageOneOptions())

    prepare("a|One\nb|2\n")
    assert module.feature_config(work) == MelConfig(16000, window=1024, hop=256)
    (line,) = read_manifest(work.manifests / "ljspeech_supervisions_test.jsonl.gz")
    assert line["text"] == "three"
    for metadata, message in {
        "a|One\nc|Two\n": r"test.csv:1: the id c is also at .*metadata.csv:2",
        "a|One\n": "lists 1 clips",
        "a|One\ngone|Two\n": r"metadata.csv:2: the transcript has no audio",
    }.items():
        with pytest.raises(UserError, match=message):
            prepare(metadata)
