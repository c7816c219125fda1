import gzip
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
import yaml

from helpers import ROOT
from nunatak.prepare.records import write_manifest
from released.make_fixtures import ARCHIVES
from released.measures import OWN_MODEL


@pytest.fixture(scope="session")
def unpacked(build_once):
    def unpack(folder):
        with tarfile.open(ARCHIVES[1]) as archive:
            archive.extractall(folder, filter="data")

    return build_once("released", unpack)


def replaced(value, old, new):
    if isinstance(value, dict):
        return {key: replaced(item, old, new) for key, item in value.items()}
    return new if isinstance(value, str) and value == old else value


def point_at_own_model(folder):
    """A run holds the absolute path of a user's model file, and refuses to resume with another.

    So the stored run gets the path that the file has here. It stays in the release's format.
    """
    exp = folder / "asr/exp-own_model"
    config, [checkpoint] = exp / "config.yaml", exp.glob("*.pt")
    old, new = yaml.safe_load(config.read_text())["model"], str(folder.resolve() / OWN_MODEL)
    config.write_text(config.read_text().replace(old, new))
    torch.save(replaced(torch.load(checkpoint, weights_only=True), old, new), checkpoint)


@pytest.fixture
def stored(unpacked, tmp_path, monkeypatch, private_cache):
    """This test's own copy of what a user stored with the release. It is the current folder."""
    folder = shutil.copytree(unpacked, tmp_path / "stored")
    point_at_own_model(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NUNATAK_ROOT", str(ROOT))
    return folder


@pytest.fixture(scope="session")
def expected(unpacked):
    """What the release computed; `record_format_1.py` shows how."""
    return json.loads((unpacked / "expected.json").read_text())


@pytest.fixture(scope="session")
def expected_outputs(unpacked):
    """The arrays that the release's models gave, by model and then by name."""
    outputs = {}
    with np.load(unpacked / "outputs.npz") as arrays:
        for key, array in arrays.items():
            label, name = key.split(":")
            outputs.setdefault(label, {})[name] = array
    return outputs


@pytest.fixture(scope="session")
def unpacked_2(build_once):
    def unpack(folder):
        with tarfile.open(ARCHIVES[2]) as archive:
            archive.extractall(folder, filter="data")

    return build_once("released-2", unpack)


@pytest.fixture(scope="session")
def expected_2(unpacked_2):
    """What the release of format 2 computed; `record_format_2.py` shows how."""
    return json.loads((unpacked_2 / "expected.json").read_text())


def relocate(folder, old):
    """Replace the folder `old` in the stored paths, as if the files had been made here."""
    new = str(folder.resolve())
    for path in [*folder.glob("*/data/*.*"), *folder.glob("*/exp*/*.*")]:
        if path.suffix in (".conf", ".json", ".yaml"):
            path.write_text(path.read_text().replace(old, new))
    for path in folder.glob("asr/data/fbank/*.jsonl.gz"):
        text = gzip.decompress(path.read_bytes()).decode().replace(old, new)
        write_manifest(path, map(json.loads, text.splitlines()))
    [checkpoint] = folder.glob("asr/exp-own_model/*.pt")
    state = torch.load(checkpoint, weights_only=True)
    torch.save(replaced(state, f"{old}/{OWN_MODEL}", f"{new}/{OWN_MODEL}"), checkpoint)


@pytest.fixture
def stored_2(unpacked_2, expected_2, tmp_path, monkeypatch, private_cache):
    """This test's own copy of what a user stored in format 2. It is the current folder."""
    folder = shutil.copytree(unpacked_2, tmp_path / "stored")
    relocate(folder, expected_2["folder"])
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NUNATAK_ROOT", str(ROOT))
    return folder


@pytest.fixture
def released_pruning(monkeypatch):
    """The releases did not recombine prefixes, which changes the texts of such random models."""
    monkeypatch.setattr("nunatak.decoding.ctc.prefix_beam.RECOMBINATION_FRAMES", 0)
