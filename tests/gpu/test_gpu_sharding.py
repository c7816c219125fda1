"""--shard-model on two simulated cards. `tools/gpu_checks.sh nodes` runs it under NCCL."""

import shutil
import sys

import pytest

from helpers import NUNATAK, keep_one_dev_cut, run, same_weights, train_command
from nunatak.files import read_records
from support.lm_training import write_text
from support.tts_helpers import MICRO_TTS, TTS_RECIPE
from support.whispers import save_whisper

pytestmark = pytest.mark.slow

SHORT = ["--world-size", 2, "--max-steps", 3, "--save-every-n", 2, "--optimizer", "adamw"]
PLAIN = ["--cuda-graphs", "false", "--kernels", "false", "--compile", "false"]
PLAIN += ["--overlap-copies", "false"]


def assert_follows_ddp(work, command):
    keep_one_dev_cut(work)
    run(*command, *SHORT, *PLAIN, "--exp-dir", work / "ddp")
    output = run(*command, *SHORT, "--shard-model", "true", "--exp-dir", work / "sharded")
    assert "on cuda" in output and "sharded over 2 ranks" in output
    ddp, sharded = (read_records(work / name / "metrics.jsonl")[-1] for name in ("ddp", "sharded"))
    for key in ("loss", "grad_norm", "valid_loss", *ddp.keys() & {"loss_scale"}):
        assert sharded[key] == pytest.approx(ddp[key], rel=0.02)


@pytest.mark.simulated_gpu(count=2, capability=(7, 5))
def test_fp16_follows_ddp_and_resumes(work):
    command = train_command(work, "--accum-grad", 2, "--use-transducer", "true")
    assert_follows_ddp(work, command)
    (work / "again").mkdir()
    shutil.copy(work / "sharded/checkpoint-2.pt", work / "again")
    flags = ["--shard-model", "true", "--exp-dir", work / "again"]
    assert "at step 2" in run(*command, *SHORT, *flags)
    assert same_weights(work / "again", work / "sharded")


@pytest.mark.simulated_gpu(count=2)
def test_recurrent_layers_in_bf16(work, tmp_path):
    (config := tmp_path / "rnn.yaml").write_text("num-workers: 0\ntensorboard: false\n")
    flags = ["--config", config, "--model", "deepspeech2", "--rnn-dim", 16, "--cnn-channels", 4]
    assert_follows_ddp(
        work, train_command(work, *flags, "--num-rnn-layers", 1, "--max-duration", 6)
    )


@pytest.mark.simulated_gpu(count=2)
def test_whisper_with_lora_and_activation_checkpointing(work, tmp_path):
    flags = ["--init-from", save_whisper(tmp_path / "model", max_tokens=64), "--use-lora", "true"]
    assert_follows_ddp(work, train_command(work, *flags, "--activation-checkpointing", "true"))


@pytest.mark.simulated_gpu(count=2)
@pytest.mark.parametrize("kind", ["rnn", "transformer"])
def test_a_language_model(work, kind):
    flags = ["--work-dir", work, "--lm-text", write_text(work / "text.txt"), "--lm-type", kind]
    flags += ["--hidden-dim", 16, "--max-tokens", 512, "--tensorboard", "false"]
    assert_follows_ddp(work, [*NUNATAK, "train-lm", *flags])


@pytest.mark.simulated_gpu(count=2)
def test_text_to_speech_with_its_previews(tmp_path, real_data):
    place = ["--work-dir", tmp_path / "work", "--config", MICRO_TTS]
    run(TTS_RECIPE / "prepare.sh", *place, "--corpus-dir", real_data / "LJSpeech-1.1")
    assert_follows_ddp(tmp_path / "work", [sys.executable, TTS_RECIPE / "train.py", *place])
