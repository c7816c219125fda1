import runpy

import pytest

from helpers import ROOT


@pytest.mark.slow
def test_the_flag_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools/flag_reference.py"))
    written = {path.name: path.read_text("utf-8") for path in tool["FOLDER"].iterdir()}
    assert written == tool["pages"](), "Run tools/flag_reference.py."
    assert not [name for name, text in written.items() if str(ROOT) in text]
