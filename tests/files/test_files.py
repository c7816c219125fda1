import gzip
import logging

import pytest

from nunatak import logs
from nunatak.errors import UserError
from nunatak.files import MAX_LINE_CHARACTERS, Stamp, atomic_write, read_lines, read_records


def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "f") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}


def test_lines_keep_their_numbers_and_compose_accents(tmp_path):
    (tmp_path / "f").write_bytes(gzip.compress("a\r\n\r\ne\u0301 \r\n".encode("utf-16")))
    assert list(read_lines(tmp_path / "f")) == [(1, "a"), (3, "é")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x" * (MAX_LINE_CHARACTERS + 1), "f:1: the line is over the limit"),
        (gzip.compress(b"abc" * 99)[:-9], "cannot be read"),
        ("ok\n天".encode("gbk"), "f:2: this is not UTF-8"),
    ],
    ids=["long", "cut short", "gbk"],
)
def test_unreadable_text_is_refused(tmp_path, data, message):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(UserError, match=message):
        list(read_lines(tmp_path / "f"))


def test_torn_record_is_passed_over(tmp_path):
    (tmp_path / "f").write_text('{"step": 1}\n{"st\n{"step": 2}\n{')
    assert read_records(tmp_path / "f") == [{"step": 1}, {"step": 2}]


def test_stamp_follows_inputs_and_outputs(tmp_path):
    (tmp_path / "out").write_text("abc")
    Stamp(tmp_path / "stamp", 1).write([tmp_path / "out"])
    assert Stamp(tmp_path / "stamp", 1).is_current()
    assert not Stamp(tmp_path / "stamp", 2).is_current()
    (tmp_path / "out").write_text("a")
    assert not Stamp(tmp_path / "stamp", 1).is_current()


def test_logs_rotate(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LOG_FILE_BYTES", 200)
    logs.log_to_file(tmp_path / "log.txt")
    for number in range(100):
        logging.getLogger("nunatak").warning("line %d", number)
    assert len(list(tmp_path.iterdir())) == 1 + logs.LOG_FILES_KEPT
    assert "line 99" in (tmp_path / "log.txt").read_text()
