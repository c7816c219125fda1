"""Runs every check on the Triton kernels, and writes each one's traceback or null to a JSON file.

Triton reads TRITON_INTERPRET=1 when it is imported, so this needs a process of its own.
"""

import json
import sys
import traceback
from pathlib import Path

import torch

from support.kernel_cases import CHECKS, TRITON_VERSIONS


def main():
    # This makes torch.empty give NaN, so that a value which no kernel wrote is noticed.
    torch.set_deterministic_debug_mode("error")
    for operator, with_triton in TRITON_VERSIONS.items():
        operator.register_kernel("cpu", with_triton)
    failures = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        try:
            check("cpu")
        except Exception:
            failures[name] = traceback.format_exc()
    assert "nunatak.models.kernels.ctc_triton" in sys.modules, "the plain versions ran instead"
    Path(sys.argv[1]).write_text(json.dumps(failures))


if __name__ == "__main__":
    main()
