"""What a rerun of run.sh keeps, and how the scripts treat their flags and their checkout."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import soundfile

from helpers import MICRO, NUNATAK, RECIPE, ROOT, refused, run, train_here
from nunatak.data.workdir import WorkDir
from nunatak.decoding.lm.files import find_models
from nunatak.errors import UserError
from nunatak.recipe.pipeline.run_flags import RecipeScripts, group_flags
from nunatak.recipe.pipeline.training_flags import TrainingFlags

RUN, PREPARE = ROOT / "run.sh", RECIPE / "prepare.sh"


def call(work, line, *, saves=True):
    """The flags that train.py gets for these words after `--`; None stands for no `--`."""
    given = group_flags((line or "").split())
    training = TrainingFlags(WorkDir(work), RecipeScripts(RECIPE), given, clears=line == "")
    if saves:
        training.save()
    return " ".join(" ".join(training.words()).replace("--if-changed restart", "").split())


def test_training_flags_are_remembered_replaced_and_cleared(tmp_path):
    assert call(tmp_path, "--num-epochs 3 --start-epoch 2") == "--num-epochs 3 --start-epoch 2"
    assert call(tmp_path, None) == "--num-epochs 3"
    assert call(tmp_path, "--profile") == "--num-epochs 3 --profile"
    assert call(tmp_path, "--if-changed refuse") == "--if-changed refuse --num-epochs 3"
    assert call(tmp_path, "--num_workers=1") == "--num-epochs 3 --num_workers=1"
    assert call(tmp_path, "--num-workers 0") == "--num-epochs 3 --num-workers 0"
    assert call(tmp_path, "--max-steps 9") == call(tmp_path, None) == "--max-steps 9"
    assert call(tmp_path, "") == call(tmp_path, None) == ""


def test_each_exp_folder_has_its_own_flags_also_in_a_copy(tmp_path):
    work = tmp_path / "work"
    call(work, f"--lr 1 --exp-dir {work}/a")
    call(work, f"--lr 2 --exp-dir {work}/b")
    assert call(work, None) == f"--exp-dir {work}/b --lr 2"
    assert call(work, f"--exp-dir {work}/a") == f"--exp-dir {work}/a --lr 1"
    copy = shutil.copytree(work, tmp_path / "copy")
    assert call(copy, None) == f"--exp-dir {copy}/a --lr 1"
    with pytest.raises(UserError, match="--exp-dir is given twice"):
        call(work, "--exp-dir a --exp-dir b")


def test_flags_of_a_training_that_never_began_do_not_replace_the_models(tmp_path):
    call(tmp_path, "--lr 1")
    training = TrainingFlags(
        WorkDir(tmp_path), RecipeScripts(RECIPE), group_flags(["--lr", "2"]), clears=False
    )
    with pytest.raises(SystemExit), training.saved_if_used():
        raise SystemExit(1)
    assert call(tmp_path, None) == "--lr 1"


def test_a_stored_config_never_names_code_to_run(tmp_path):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/epoch-1.pt").touch()
    (tmp_path / "exp/config.yaml").write_text("model: /tmp/theirs.py:Model\n")
    training = TrainingFlags(WorkDir(tmp_path), RecipeScripts(RECIPE), {}, clears=False)
    with pytest.raises(UserError, match="would run that code"):
        training.keep_other_run(lambda: "model: ctc\n")


@pytest.mark.slow
def test_another_language_model_keeps_the_model_and_its_flags(work):
    flags = ["--work-dir", work, "--stop-stage", 3]
    run(RUN, *flags, "--stage", 3, "--", "--max-steps", 2, "--config", MICRO)
    output = run(RUN, *flags, "--stage", 2, "--lm-order", 2)
    assert "remembered training flags --max-steps 2" in output and "nothing to do" in output
    assert find_models(work / "data/lm").first.name == "2-gram.arpa"
    assert [path.name for path in work.glob("exp*")] == ["exp"]


@pytest.mark.slow
def test_recordings_rewritten_at_the_same_length_make_a_new_run(corpus, work, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    flags = ["--work-dir", work, "--stop-stage", 3]
    run(RUN, *flags, "--stage", 3, "--", "--max-steps", 2, "--config", MICRO)
    for path in copy.glob("train*/**/*.flac"):
        samples, rate = soundfile.read(path)
        soundfile.write(path, samples[::-1], rate)
    output = run(RUN, *flags, "--corpus-dir", copy)
    assert "the training audio" in output and "nothing to do" not in output
    assert sorted(path.name for path in work.glob("exp*")) == ["exp", "exp.old-1"]


@pytest.mark.slow
def test_a_model_whose_flags_were_never_remembered_is_kept(work):
    WorkDir(work).remember({"config": str(MICRO)})
    assert train_here(work, "--max-steps", 2, "--lr", 0.02) == 0
    output = run(RUN, "--work-dir", work, "--stage", 3, "--stop-stage", 3, "--config", MICRO)
    assert "exp/config.yaml" in output and "nothing to do" in output
    assert "exp/config.yaml" in run(RUN, "--work-dir", work, "--stage", 3, "--stop-stage", 3)
    cleared = run(RUN, "--work-dir", work, "--stage", 3, "--", "--lr", 1, "--print-config")
    assert "max-steps: 2" not in cleared


@pytest.mark.slow
def test_no_language_model_and_back(work):
    run(PREPARE, "--work-dir", work, "--stage", 2, "--lm", "none")
    assert WorkDir(work).remembered()["lm"] == "none" and find_models(work / "data/lm") is None
    run(PREPARE, "--work-dir", work, "--stage", 2, "--lm-order", 3)
    assert find_models(work / "data/lm").first.name == "3-gram.arpa"


@pytest.mark.parametrize(
    "command",
    [
        [PREPARE, "--corpus-dir", "a", "--corpus_dir=b"],
        [RUN, "--corpus-dir", "a", "--corpus-dir", "b"],
        [RUN, "--vocab-size", 9, "--vocab-size", 8],
        [RUN, "--stage", 3, "--num-jobs", 9, "--num-jobs", 8],
        [RUN, "--config", "tiny", "--", "--config", "small"],
        [RUN, "--", "--manifest-dir", "a", "--manifest-dir", "b"],
        [*NUNATAK, "train", "--recipe", "fsdd", "--recipe", "mls"],
        [*NUNATAK, "decode", "--work-dir", "a"],
        [ROOT / "tools/gpu_checks.sh", "--out", "a", "--out", "b"],
    ],
)
def test_a_flag_given_twice_is_refused(command, tmp_path):
    split = command.index("--") if "--" in command else len(command)
    command = [*command[:split], "--work-dir", tmp_path, *command[split:]]
    assert "is given twice" in refused(*command, cwd=tmp_path)


def test_parts_add_up_and_stay_with_their_corpus(tmp_path):
    def parts(*flags):
        run(PREPARE, "--work-dir", tmp_path, "--stop-stage", 0, "--corpus-dir", *flags)
        return WorkDir(tmp_path).remembered()["parts"]

    assert parts(ROOT / "docs", "--parts", "a", "--parts", "b,c") == "a,b,c"
    assert parts(f"{ROOT}/docs/") == "a,b,c"
    assert parts(ROOT / "egs") == ""
    output = refused(PREPARE, "--work-dir", tmp_path, "--stage", 2, "--corpus-dir", ROOT / "docs")
    assert "was not prepared with --corpus-dir" in output


def test_a_recipe_may_override_the_flags_of_the_helpers(work, tmp_path):
    recipe = Path(shutil.copytree(RECIPE, tmp_path / "recipe", ignore=lambda *_: ["data", "exp"]))
    script = (recipe / "prepare.sh").read_text()
    script = script.replace('parse_options "$@"', 'parse_options --stage 1 --vocab-size 80 "$@"')
    (recipe / "prepare.sh").write_text(script.replace("--fetch", "--lm-order 1 --fetch"))
    run(recipe / "prepare.sh", "--work-dir", work, "--stage", 2, env={"NUNATAK_ROOT": ROOT})
    assert find_models(work / "data/lm").first.name == "1-gram.arpa"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["run.sh", "egs/fsdd/ASR/prepare.sh"])
def test_a_script_works_on_the_checkout_that_it_lies_in(script, tmp_path):
    clone, left_out = tmp_path / "clone", shutil.ignore_patterns("exp*", "download", "demo")
    shutil.copytree(ROOT / "shared", clone / "shared")
    shutil.copytree(ROOT / "local", clone / "local")
    shutil.copytree(ROOT / "egs/fsdd", clone / "egs/fsdd", ignore=left_out)
    shutil.rmtree(clone / "egs/fsdd/ASR/data", ignore_errors=True)
    shutil.copy(RUN, clone)
    with (clone / "shared/nunatak/recipe/pipeline/steps.py").open("a") as file:
        file.write("print('the library of the clone')\n")
    flags = ["--recipe", "fsdd"] if script == "run.sh" else []
    first = {"PYTHONPATH": ROOT / "shared", "NUNATAK_ROOT": ROOT}
    assert "the library of the clone" in refused(clone / script, *flags, "--stage", 1, env=first)
    assert WorkDir(clone / "egs/fsdd/ASR").remembered()["recipe"] == "fsdd"


def test_a_checkout_behind_a_link_keeps_the_work_folders_corpus(work, corpus, tmp_path):
    (tmp_path / "link").symlink_to(ROOT)
    output = run(tmp_path / "link/run.sh", "--work-dir", work, "--stop-stage", 0)
    assert f"Using {corpus}" in output and not (work / "demo").exists()


def test_the_three_files_of_format_2_become_one(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "prepare.conf").write_text(f"recipe=librispeech\ncorpus_dir={ROOT}\nvocab_size=77\n")
    record = {"flags": {"lr": ["--lr", "2"]}, "folder": str(tmp_path), "seen": "", "kept": {}}
    stored = {"recipe": "librispeech", "exp_dir": "exp", "runs": {"exp": record}}
    (data / "train.json").write_text(json.dumps(stored) + "\n")
    assert f"Using {ROOT}" in run(PREPARE, "--work-dir", tmp_path, "--stop-stage", 0)
    assert [path.name for path in data.glob("[!.]*")] == ["remembered-flags.json"]
    assert WorkDir(tmp_path).remembered()["vocab_size"] == "77" and call(tmp_path, None) == "--lr 2"


def test_edited_training_flags_that_are_not_text_are_refused(tmp_path):
    call(tmp_path, "--lr 1")
    memory = WorkDir(tmp_path).memory
    memory.write_text(memory.read_text().replace('"1"', "2"))
    with pytest.raises(UserError, match='"train" is damaged'):
        call(tmp_path, None)


def test_values_stay_text_in_the_shell_and_an_edited_memory_is_checked(tmp_path):
    text = f"-x $(touch {tmp_path}/ran) `false` 'a' \"b\" \\ * é\n"
    command = [PREPARE, "--work-dir", tmp_path, "--stop-stage", 0]
    run(*command, "--corpus-dir", ROOT, "--units", text)
    run(*command)
    memory = WorkDir(tmp_path).memory
    assert WorkDir(tmp_path).remembered()["units"] == text and not (tmp_path / "ran").exists()
    memory.write_text(memory.read_text().replace('"demo": "false"', '"demo": "ls"'))
    assert f"{memory}: demo is 'ls'" in refused(*command)
    memory.write_text(memory.read_text()[:-5])
    assert f"{memory} is damaged" in refused(*command)


@pytest.mark.slow
def test_a_users_model_reaches_decoding_and_export_by_a_flag(work, tmp_path):
    with tarfile.open(ROOT / "tests/released/release-d000782.tar.xz") as archive:
        archive.extract("model.py", tmp_path, filter="data")
    (config := tmp_path / "short.yaml").write_text("max-steps: 1\nnum-workers: 0\n")
    flags = ["--work-dir", work, "--config", config, "--stage", 3, "--stop-stage", 5]
    output = run(RUN, *flags, "--", "--model", "model.py:Convolutional", cwd=tmp_path)
    assert "test-clean: WER" in output and (work / "exp/export/model.onnx").is_file()
    again = run(RUN, "--work-dir", work, "--stage", 4, "--stop-stage", 5)
    assert "Decoded already" in again and "Exported already" in again
    assert "would run that code" in refused(*NUNATAK, "export", "--work-dir", work)
