"""Fine-tuning the real whisper-tiny on real speech whose labels have no case or punctuation."""

import pytest

from helpers import ROOT, run, train_here
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.files import read_records

CUSTOM = ROOT / "egs/custom/ASR"
LABELS = {
    "LJ001-0002": "IN BEING COMPARATIVELY MODERN",
    "LJ001-0006": "AND IT IS WORTH MENTION IN PASSING THAT AS AN EXAMPLE OF FINE TYPOGRAPHY",
    "LJ001-0008": "HAS NEVER BEEN SURPASSED",
}


@pytest.mark.slow
def test_they_take_the_models_own_and_a_good_model_learns_slower(real_data, tmp_path, monkeypatch):
    wavs, splits = real_data / "LJSpeech-1.1/wavs", ["train", "train", "dev"]
    rows = [f"{wavs / k}.wav,{v},{s}" for (k, v), s in zip(LABELS.items(), splits, strict=True)]
    (table := tmp_path / "list.csv").write_text("\n".join(["path,text,split", *rows]))
    flags = ["--corpus-dir", table, "--work-dir", tmp_path, "--test-share", 0, "--stop-stage", 1]
    run(CUSTOM / "prepare.sh", *flags)
    seen, load = set(), SpeechDataset.__getitem__

    def noting_labels(dataset, request):
        batch = load(dataset, request)
        rows = zip(batch.ids, batch.tokens.tolist(), batch.token_lengths, strict=False)
        seen.update(each.decode(ids[1:n]) for _, ids, n in rows for each in dataset.tokenizers)
        return batch

    monkeypatch.setattr(SpeechDataset, "__getitem__", noting_labels)
    start = ["--init-from", "openai/whisper-tiny", "--language", "en", "--num-epochs", 1]
    rates = {}
    for name, more in (
        ("default", []),
        ("plain", ["--restore-punctuation", "false", "--lr", 1e-4]),
    ):
        seen.clear()
        exp = ["--exp-dir", tmp_path / name]
        assert train_here(tmp_path, *start, *more, *exp, recipe=CUSTOM) == 0
        assert any(text.endswith("typography.") for text in seen) == (name == "default")
        rates[name] = read_records(tmp_path / name / "metrics.jsonl")[1]["lr"]
    assert rates["default"] == pytest.approx(rates["plain"] / 5)
