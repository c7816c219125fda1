import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from nunatak.config import Parser, Settings, option, resolve
from nunatak.errors import UserError
from nunatak.runtime.config_files import config_layers
from nunatak.runtime.ranks.config import LaunchConfig


@dataclass(frozen=True)
class Options:
    """Options."""

    lr: float = option(0.1, "Rate", at_least=0)
    epochs: int | None = option(3, "Epochs", replaces="steps")
    steps: int | None = option(None, "Steps", replaces="epochs")
    use_noise: bool = option(False, "100% noise")
    name: str = option("a", "Name")
    kind: Literal["none", "sqrt"] = option("sqrt", "Kind")
    sets: tuple[str, ...] = option((), "Sets")
    folder: Path | None = option(None, "Folder")


def load(path, *flags):
    given = Parser([Options], None).read(flags)
    return Settings([Options], *config_layers(path, [Options], path.parent, given), given)


CLEAN = "lr: 1e-3\nuse-noise: true\nname: 007\nsets: [dev, test]\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        b"---\n# note\nLR:\t0.001  \nuse_noise: Yes\n--name: '007'\nsets: dev,test",
    ],
)
def test_config_as_people_save_it(tmp_path, saved):
    (tmp_path / "c.yaml").write_bytes(saved)
    wanted = Options(lr=0.001, use_noise=True, name="007", sets=("dev", "test"))
    assert load(tmp_path / "c.yaml")[Options] == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\nuse-nose: 1", r"c.yaml:3: unknown key 'use-nose'. Did you mean use-noise\?"),
        ("lr: 0,001", "c.yaml:1: lr is '0,001'. Use a number"),
        ("lr: -1", "at least 0"),
        ("lr: nan", "Use a number"),
        ("lr:", "needs a value"),
        ("epochs: 2.5", "whole number"),
        ("lr: 1\nlr: 2", "c.yaml:2: lr is set twice"),
        ("kind: cubic", "none, sqrt"),
        ("name:\n  inner: 1", "nested"),
        ("if nme is a:\n  lr: 1", r"c.yaml:1: unknown key 'nme'. Did you mean name\?"),
        ("if kind is cubic:\n  lr: 1", "c.yaml:1: kind is 'cubic'"),
        ("if name is b:\nlr: 1", "c.yaml:1: `if name is b:` needs indented"),
        ("if name is b:\n  lr: x", "c.yaml:2: lr is 'x'"),
        ("if name is b:\n  if name is c:\n    lr: 1", "c.yaml:2: .* nested"),
        ("lr = 1", "key: value"),
        ("lr: [1", "not valid YAML"),
        ("base: c.yaml", "its own base"),
        ("base: other", "c.yaml:1: there is no config 'other'"),
        ("base:", "c.yaml:1: base takes one config"),
        ("name: caf\udce9", "c.yaml:1: this is not UTF-8"),
    ],
)
def test_bad_config_names_line_and_cause(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text, errors="surrogateescape")
    with pytest.raises(UserError, match=message):
        load(tmp_path / "c.yaml")


def test_flags_win_over_a_config_and_that_over_its_base(tmp_path):
    (tmp_path / "base.yaml").write_text("lr: 1\nname: base\nsteps: 7\nkind: none")
    (tmp_path / "c.yaml").write_text("lr: 2\nbase: base\nname: c")
    options = load(tmp_path / "c.yaml", "--name=flag", "--use_noise", "TRUE")[Options]
    assert options == Options(2, None, 7, True, "flag", "none")
    assert load(tmp_path / "c.yaml", "--epochs", "5")[Options].steps is None


SECTIONS = """
if folder is not none:
  kind: none
if kind is none:
  lr: 2
If --use_noise is YES:
  lr: 3
lr: 1
"""


@pytest.mark.parametrize(
    ("own", "flags", "lr"),
    [
        ("", "", 1),
        ("", "--kind none", 2),
        ("kind: none", "", 2),
        ("", "--folder a", 2),
        ("", "--folder a --kind sqrt", 1),
        ("", "--kind none --use-noise 1", 3),
        ("lr: 4", "--kind none", 4),
        ("", "--kind none --lr 5", 5),
    ],
)
def test_a_section_applies_when_its_condition_holds(tmp_path, own, flags, lr):
    (tmp_path / "base.yaml").write_text(SECTIONS)
    (tmp_path / "c.yaml").write_text(f"base: base\n{own}")
    assert load(tmp_path / "c.yaml", *flags.split())[Options].lr == lr


def test_written_settings_read_back_the_same(tmp_path):
    (tmp_path / "c.yaml").write_text(CLEAN)
    first = load(tmp_path / "c.yaml", "--steps", "4", "--name", "no: #1", "--folder", "/a b")
    (tmp_path / "again.yaml").write_text(first.to_yaml())
    assert load(tmp_path / "again.yaml")[Options] == first[Options]


def test_settings_can_travel_to_a_spawned_rank():
    assert pickle.loads(pickle.dumps(Settings([LaunchConfig])))[LaunchConfig] == LaunchConfig()


def test_help_shows_every_flag():
    text = Parser([Options], "About").format_help()
    assert "--use-noise BOOL" in text and "100% noise (default: false)" in text


def test_help_opens_with_the_common_flags_and_lists_each_once():
    text = Parser([Options], "About", common=["folder", "lr"]).format_help()
    assert re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE)[:3] == ["--folder", "--lr", "--epochs"]
    assert text.count("--folder") == 1


@pytest.mark.parametrize(
    "words", ["--folder a --folder b", "--use-noise 1 --use_noise=0", "--lr 1 --name x --lr 1"]
)
def test_a_flag_given_twice_is_refused(words):
    with pytest.raises(UserError, match=f"{words.split()[0]} is given twice"):
        Parser([Options], None).read(words.split())


def test_a_flag_of_several_values_adds_up():
    flags = Parser([Options], None).read(["--sets", "a,b", "c", "--lr", "1", "--sets", "d"])
    assert flags["sets"] == ("a", "b", "c", "d")


def test_each_rule_sees_what_the_rules_before_it_decided():
    first = Settings([Options], {"lr": 2})
    rules = [
        lambda settings, flags: {"lr": settings[Options].lr * flags["times"]},
        lambda settings, flags: None,
        lambda settings, flags: {"name": str(settings[Options].lr)},
    ]
    assert resolve(first, {"times": 3}, rules)[Options] == Options(lr=6, name="6")
    assert first[Options] == Options(lr=2)
