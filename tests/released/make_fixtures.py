"""Makes the archive of a format: what users stored with its release, and what that computed.

    mkdir /tmp/release && git archive d000782 | tar -x -C /tmp/release
    python tests/released/make_fixtures.py 2 /tmp/release

Only the release may write the archive. If a test of it fails, the fault is in today's code.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMMITS = {1: "4c813e8", 2: "d000782"}  # The last release that wrote each format.
ARCHIVES = {1: HERE / "release-0.1.0.tar.xz", 2: HERE / "release-d000782.tar.xz"}


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("format", type=int, choices=ARCHIVES)
    parser.add_argument("release", type=Path, help=f"A checkout of the format's commit: {COMMITS}")
    options = parser.parse_args()
    release, output = options.release.resolve(), ARCHIVES[options.format]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(release / "shared"), str(HERE.parent)]),
            "NUNATAK_ROOT": str(release),
            "NUNATAK_PYTHON": sys.executable,
            "OMP_NUM_THREADS": "1",
            "XDG_CACHE_HOME": cache,
        }
        command = [sys.executable, "-m", f"released.record_format_{options.format}", release]
        subprocess.run(command, cwd=folder, env=environment, check=True)
        with tarfile.open(output, "w:xz", preset=9) as archive:
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, path.name, filter=without_owner)
    print(f"{output}: {output.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
