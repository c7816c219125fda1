import gzip
import math

import numpy as np
import pytest

from nunatak.errors import UserError
from nunatak.lm.arpa import read_arpa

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
    ],
    ids=["plain", "gzip", "windows", "spaces", "preamble", "absent-order", "empty-order"],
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
        ("2=2", "2=3", "lm:15: the header promises 3 2-grams, but there are 2"),
        ("2=2", "2=1", "lm:13: .* there are more"),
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
