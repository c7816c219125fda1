import bz2
import gzip
import lzma
import math

import numpy as np
import pytest

from nunatak.decoding.lm.arpa import read_arpa
from nunatak.errors import UserError

ARPA = """\\data\\
ngram 1=4
ngram 2=2

\\1-grams:
-99\t<s>\t-0.5
-1\t</s>
-0.5\tCAFÉ\t-0.25
-inf\t10\u00a0000

\\2-grams:
-0.1\t<s> CAFÉ
-0.2\tCAFÉ </s>

\\end\\
"""


@pytest.mark.parametrize(
    "content",
    [
        ARPA.encode(),
        gzip.compress(ARPA.encode()),
        ARPA.replace("\n", "\r\n").encode("utf-8-sig"),
        ARPA.replace("\t", "  ").replace("=", "=  ").encode(),
        f"Written by some tool\n\n{ARPA}".encode(),
        ARPA.replace("2=2", "2=2\nngram 3=0").encode(),
        ARPA.replace("2=2", "2=2\nngram 3=0").replace("\\end", "\\3-grams:\n\\end").encode(),
        bz2.compress(ARPA.encode()),
        lzma.compress(ARPA.encode()),
        f"{ARPA}# Written by some tool\n".encode(),
        ARPA.replace("ngram 1=4", "ngram  1=       4").replace("> CAFÉ", "> CAFÉ\t0").encode(),
        ARPA.replace("-0.1\t", "-1e-01\t").rstrip().encode(),
    ],
    ids=[
        "plain",
        "gzip",
        "windows",
        "spaces",
        "preamble",
        "absent-order",
        "empty-order",
        "bzip2",
        "xz",
        "postscript",
        "irstlm",
        "no-last-newline",
    ],
)
def test_reads_the_forms_that_tools_write(tmp_path, content):
    (tmp_path / "lm").write_bytes(content)
    arpa = read_arpa(tmp_path / "lm")
    unigrams, bigrams = arpa.ngrams
    assert arpa.vocabulary == ["<s>", "</s>", "CAFÉ", "10\u00a0000"]
    assert bigrams.words.tolist() == [[0, 2], [2, 1]]
    np.testing.assert_allclose(unigrams.log_probs / math.log(10), [-99, -1, -0.5, -99], 1e-6)
    np.testing.assert_allclose(unigrams.backoffs / math.log(10), [-0.5, 0, -0.25, 0], 1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "", "lm: not an ARPA file"),
        ("\\data\\", "mmap lm http", "KenLM binary"),
        ("2=2", "3=2", "lm:3: expected 'ngram 2=COUNT'"),
        ("2=2", "2=900000000", "lm:3: .* over the limit"),
        ("2=2", "2=300", "lm:15: the header promises 300 2-grams, but there are 2"),
        ("-0.1\t<s> CAFÉ\n", "-0.1\t<s> CAFÉ\n" * 20, "lm:26: .* there are over 14"),
        ("\\data\\", "iARPA\n\\data\\", "IRSTLM's iARPA format"),
        ("\\data\\", "qARPA 2 256 256\n\\data\\", "IRSTLM's qARPA format"),
        ("\\data\\", "blmt 2 4 2", "IRSTLM binary"),
        ("\\data\\", "SRILM_BINARY_NGRAM_002", "SRILM binary"),
        ("-0.1\t", "nan\t", "lm:12: expected a log10 probability"),
        ("-0.1\t", "0.8\t", "lm:12: expected a log10 probability"),
        ("<s> CAFÉ", "<s>", "lm:12: expected a log10 probability"),
        ("<s> CAFÉ", "<s> TEA", "lm:12: the word 'TEA' is not among the unigrams"),
        ("\\2-grams", "\\3-grams", r"lm:11: expected \\2-grams"),
        ("\\end\\", "", "cut short in its 2-grams"),
        ("\\end\\", "\\end\\\n\\data\\", "lm:16: there is text after"),
    ],
)
def test_names_the_fault(tmp_path, old, new, message):
    (tmp_path / "lm").write_text(ARPA.replace(old, new), "utf-8")
    with pytest.raises(UserError, match=message):
        read_arpa(tmp_path / "lm")


def test_names_a_broken_download(tmp_path):
    (tmp_path / "lm.gz").write_bytes(gzip.compress(ARPA.encode())[:-6])
    with pytest.raises(UserError, match=r"lm\.gz: cannot be read"):
        read_arpa(tmp_path / "lm.gz")


@pytest.mark.parametrize(
    ("old", "new"), [("2=2", "2=3"), ("2=2", "2=1"), ("2=2", "2=0"), ("1=4", "1=5"), ("1=4", "1=3")]
)
def test_counts_that_are_a_little_off_give_a_warning(tmp_path, caplog, old, new):
    (tmp_path / "lm").write_text(ARPA.replace(old, new), "utf-8")
    arpa = read_arpa(tmp_path / "lm")
    assert [len(ngrams.words) for ngrams in arpa.ngrams] == [4, 2]
    assert f"the header promises {new[2]} {new[0]}-grams" in caplog.text


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, compress):
    content = compress(ARPA.rstrip().encode())
    for size in range(len(content)):
        (tmp_path / "lm").write_bytes(content[:size])
        with pytest.raises(UserError, match="lm"):
            read_arpa(tmp_path / "lm")


def test_a_word_may_be_a_space_of_another_script(tmp_path):
    """KenLM and SRILM split only at ASCII spaces, so Chinese text gives them such words."""
    text = ARPA.replace("CAFÉ", "\u3000")
    (tmp_path / "lm").write_text(text, "utf-8")
    arpa = read_arpa(tmp_path / "lm")
    assert arpa.vocabulary[2] == "\u3000" and arpa.ngrams[1].words.tolist() == [[0, 2], [2, 1]]


def test_a_mark_may_be_missing_from_the_unigrams(tmp_path):
    (tmp_path / "lm").write_text(ARPA.replace("<s> CAFÉ", "CAFÉ <unk>"), "utf-8")
    arpa = read_arpa(tmp_path / "lm")
    assert arpa.vocabulary[4] == "<unk>" and arpa.ngrams[1].words.tolist() == [[2, 4], [2, 1]]
    assert arpa.ngrams[0].log_probs[4] == pytest.approx(-99 * math.log(10))
