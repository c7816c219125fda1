"""Large corpora in small: the index, padding, workers' memory, and features over machines."""

import gzip
import json
import runpy
import shutil
import tracemalloc

import numpy as np
import pytest
from benchmarks.generated_corpus import write_generated

from helpers import RECIPE, ROOT, finish, librispeech, refused, start
from nunatak.audio.fbank import FeatureConfig
from nunatak.data import index
from nunatak.data.batching.plan import PlanSettings
from nunatak.data.index import CutIndex
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.files import file_state
from nunatak.prepare import features as extract
from nunatak.prepare.manifests import StageOneOptions
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer

CUTS = 6000
benchmark = runpy.run_path(str(ROOT / "tools/benchmark_scale.py"))


@pytest.fixture(scope="session")
def generated(build_once):
    def build(folder):
        write_generated(WorkDir(folder), "librispeech", CUTS, recordings=30)

    return build_once("generated", build)


def open_index(work):
    return CutIndex([work / "data/fbank/librispeech_cuts_train.jsonl.gz"])


def test_a_second_start_reads_no_manifest_and_holds_a_few_numbers_a_cut(generated, monkeypatch):
    tokenizer = load_tokenizer(generated / "data/lang_generated")
    open_index(generated).token_counts(tokenizer)
    monkeypatch.setattr(index, "read_manifest_lines", None)
    monkeypatch.setattr(index, "_count_tokens", None)
    tracemalloc.start()
    cuts = open_index(generated)
    counts = cuts.token_counts(tokenizer)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(counts.tokens) == CUTS and cuts[CUTS - 1]["id"].endswith(str(CUTS - 1))
    assert held < 50 * CUTS


@pytest.mark.parametrize("units", ["bpe", "char"])
def test_token_counts_are_those_of_whole_transcripts(generated, tmp_path, units):
    texts = [*list(open_index(generated).texts())[:300], "A A A", "", "ÉÉ É AB"]
    cuts = [{"id": "x", "duration": 1, "supervisions": [{"text": text}]} for text in texts]
    path = tmp_path / "cuts.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, cuts)).encode()))
    tokenizer = load_tokenizer(generated / "data/lang_generated")
    tokenizer = CharTokenizer.train(texts[:300]) if units == "char" else tokenizer
    wanted = [
        [len(ids), np.count_nonzero(np.diff(ids) == 0), ids.count(tokenizer.unk_id)]
        for ids in map(tokenizer.encode, texts)
    ]
    assert np.transpose(CutIndex([path]).token_counts(tokenizer)).tolist() == wanted


@pytest.mark.parametrize("seconds", [200, 1000])
def test_padding_with_fillers_is_under_a_tenth(generated, seconds):
    frames, speeds = open_index(generated).frames, (0.9, 1.0, 1.1)
    padding = benchmark["padding_share"]
    assert padding(frames, PlanSettings(100 * seconds, 16, speeds)) < 0.1
    assert padding(frames, PlanSettings(100 * seconds, 1, speeds)) > 0.2


@pytest.mark.slow
def test_workers_memory_levels_off(generated):
    sizes = benchmark["worker_megabytes"](generated, 400)
    assert sizes[-1] - sizes[0] < 10  # keeping what it read would add 70 MB


def test_tasks_share_the_shards_and_a_restart_keeps_what_is_done(work, monkeypatch):
    monkeypatch.setattr(extract, "SHARD_SECONDS", 10)
    folder, module = WorkDir(work), librispeech()()

    def archives():
        return {path: file_state(path) for path in folder.fbank.glob("*/*.lca")}

    def contents():
        return {path: path.read_bytes() for path in [*archives(), *folder.fbank.glob("*.gz")]}

    shutil.rmtree(folder.fbank)
    extract.extract_corpus(module, folder, StageOneOptions())
    wanted, total = contents(), len(archives())
    shutil.rmtree(folder.fbank)

    extract.extract_share(module, folder, 2, 3, 1)
    kept = archives()
    assert len(kept) == len(range(1, total, 3)) > 1
    with pytest.raises(UserError, match="stage 1 did not finish"):
        extract.Manifests(folder.fbank, "librispeech").parts()
    torn = kept.popitem()[0]
    torn.write_bytes(torn.read_bytes()[:99])
    for task in (1, 2):
        extract.extract_share(module, folder, task, 2, 1)
    assert kept.items() < archives().items()
    monkeypatch.setattr(FeatureConfig, "extract", None)  # only the joining is left
    extract.extract_corpus(module, folder, StageOneOptions())
    assert contents() == wanted


@pytest.mark.slow
def test_tasks_of_an_array_run_side_by_side(work):
    wanted = {path.name: path.read_bytes() for path in work.glob("data/fbank/*train*/*.lca")}
    shutil.rmtree(work / "data/fbank")
    array = {"SLURM_ARRAY_TASK_COUNT": 2, "SLURM_ARRAY_TASK_MIN": 0, "SLURM_ARRAY_TASK_MAX": 1}
    command = [ROOT / "tools/slurm_features.sbatch", RECIPE / "prepare.sh", "--work-dir", work]
    tasks = [start(*command, env=array | {"SLURM_ARRAY_TASK_ID": n}, warm=True) for n in (0, 1)]
    outputs = [finish(task) for task in tasks]
    assert "Task 1 of 2 made 2" in outputs[0] and "Task 2 of 2 made 1" in outputs[1]
    assert {p.name: p.read_bytes() for p in work.glob("data/fbank/*train*/*.lca")} == wanted
    assert "I/N" in refused(RECIPE / "prepare.sh", "--work-dir", work, "--features", "2")
