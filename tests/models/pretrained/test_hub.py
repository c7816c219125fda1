"""Which files are fetched from a hub, and from which commit."""

import json
import socket
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_api

from helpers import MICRO, ROOT, last_checkpoint, run, train_here
from nunatak.errors import UserError
from nunatak.models.pretrained import hub as hub_module
from nunatak.models.pretrained.hub_files import hub_name
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint
from support.mock_hub import NAME, serving
from support.wav2vec2_models import save_encoder

SMALL = {"config.json", "preprocessor_config.json"}
FROZEN = "feature_extractor.conv_layers.0.conv.weight"


@pytest.fixture
def hub(tmp_path, monkeypatch, private_cache):
    monkeypatch.chdir(tmp_path)
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def push(hub, folder, seed, branch="main"):
    """The new commit, and a weight that training leaves alone."""
    weight = save_encoder(folder / "upstream", seed=seed).state_dict()[FROZEN]
    return hub.push(folder / "upstream", branch), weight


def fetched_weight(name):
    return load_checkpoint(local_checkpoint(Path(name).absolute()))["model"][FROZEN]


@pytest.mark.parametrize(
    ("text", "is_name"),
    [
        ("a/b", True),
        ("a/b-0.6b@v1.0", True),
        ("a/b@refs/pr/1", True),
        ("a/b@", False),
        ("a/b/c", False),
        ("a/b.pt", False),
        ("here/b@main", False),
    ],
)
def test_names_and_paths(tmp_path, monkeypatch, text, is_name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert hub_name(Path(text).absolute()) == (text if is_name else None)


@pytest.mark.parametrize("form", ["whole", "shards", "pickle"])
def test_only_one_set_of_weights_is_fetched(hub, tmp_path, form):
    model = save_encoder(folder := tmp_path / "upstream")
    wanted = {"model.safetensors"}
    if form != "whole":
        (folder / "model.safetensors").unlink()
        wanted = {"pytorch_model.bin"}
    if form == "shards":
        model.save_pretrained(folder, max_shard_size="8KB")
        wanted = {path.name for path in folder.glob("model*")}
        assert len(wanted) > 2
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    others = "model.fp32-00001-of-00001.safetensors model.safetensors.index.fp32.json model.nemo"
    for name in [*others.split(), "trainer_state.json", "merges.txt", "generation_config.json"]:
        (folder / name).write_text(json.dumps({"name": name}))
    hub.push(folder)
    assert torch.equal(fetched_weight(NAME), model.state_dict()[FROZEN])
    assert hub.fetched == {*SMALL, "merges.txt", "generation_config.json", *wanted}


def test_a_name_follows_its_branch_and_works_offline_once_cached(hub, tmp_path):
    first, old = push(hub, tmp_path, 0)
    assert torch.equal(fetched_weight(NAME), old)
    (_, new), (_, other) = push(hub, tmp_path, 1), push(hub, tmp_path, 2, "refs/pr/1")
    wanted = {NAME: new, f"{NAME}@{first}": old, f"{NAME}@refs/pr/1": other}
    for is_up in (True, False):
        for name, weight in wanted.items():
            assert torch.equal(fetched_weight(name), weight)
        for name in (f"{NAME}@v2", "someone/else"):
            with pytest.raises(UserError, match=f"{name} .*{'404' if is_up else 'refused'}"):
                fetched_weight(name)
        hub.go_down()
    (tmp_path / f"hub/models--someone--model/snapshots/{first}/model.safetensors").unlink()
    with pytest.raises(UserError, match=r"from Hugging Face failed.*refused"):
        fetched_weight(f"{NAME}@{first}")


def test_a_hub_that_never_answers_is_not_waited_for(hub, tmp_path, monkeypatch):
    _, weight = push(hub, tmp_path, 0)
    fetched_weight(NAME)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(hf_api.api, "endpoint", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(hub_module, "_TIMEOUT_SECONDS", 0.05)
        assert torch.equal(fetched_weight(NAME), weight)
        with pytest.raises(UserError, match="timed out"):
            fetched_weight("someone/else")


def test_an_unusable_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    save_encoder(folder := tmp_path / "upstream")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    hub.push(folder)
    with pytest.raises(UserError, match="holds a bert model"):
        fetched_weight(NAME)
    (folder / "config.json").unlink()
    hub.push(folder)
    with pytest.raises(UserError, match=r"has no config\.json"):
        fetched_weight(NAME)
    assert hub.fetched == {"config.json"}


@pytest.mark.slow
def test_a_run_resumes_from_the_commit_that_it_began_with(hub, work, tmp_path):
    def check(step, pinned, weight):
        state = last_checkpoint(work / "exp")
        assert state["step"] == step and torch.equal(state["model"][f"encoder.{FROZEN}"], weight)
        assert json.loads((work / "exp/inputs.json").read_text())["init-from"] == pinned

    first, old = push(hub, tmp_path, 0)
    assert train_here(work, "--init-from", NAME, "--max-steps", 1) == 0
    second, new = push(hub, tmp_path, 1)
    assert train_here(work, "--init-from", NAME, "--max-steps", 2) == 0
    check(2, f"{NAME}@{first}", old)

    newest = ["--init-from", f"{NAME}@main", "--max-steps", 3]
    assert "the starting model (changed)" in train_here(work, *newest)
    assert train_here(work, *newest, "--if-changed", "restart") == 0
    push(hub, tmp_path, 2)
    fetched_weight(NAME)  # The cache's own record of the branch moves on too.
    hub.go_down()
    stages = ["--work-dir", work, "--config", MICRO, "--stage", 3, "--stop-stage", 3]
    run(ROOT / "run.sh", *stages, "--", *newest[:2], "--max-steps", 4)
    check(4, f"{NAME}@main@{second}", new)
    assert [path.name for path in work.glob("exp.old*")] == ["exp.old-1"]
