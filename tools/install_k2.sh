#!/usr/bin/env bash
# Makes an environment for k2, whose wheel needs an older Python and torch than nunatak does.
# Prints the interpreter to pass as --k2-python. A working environment is left as it is.
set -euo pipefail

usage="usage: tools/install_k2.sh DIR"

fail() {
  echo "error: $*" >&2
  exit 1
}

case "${1:-}" in
  -h | --help) echo "$usage"; exit 0 ;;
  "" | -*) fail "$usage" ;;
esac
[ $# -eq 1 ] || fail "$usage"

case "$1" in
  /*) dir=$1 ;;
  *) dir=$PWD/$1 ;;
esac
python=$dir/bin/python

has_k2() {
  # k2's extension links to libpython, which is in the environment's lib folder.
  LD_LIBRARY_PATH=$dir/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$python" -I -c 'import k2'
}

if has_k2 2> /dev/null; then
  echo "$python"
  exit 0
fi

[ "$(uname -sm)" = "Linux x86_64" ] ||
  fail "this script is for Linux on x86_64. Install k2 as its own manual says."

if [ ! -x "$python" ]; then
  command -v micromamba > /dev/null ||
    fail "micromamba is not on PATH, and k2 needs it for Python 3.9. Install micromamba."
  if [ -e "$dir" ] && [ ! -d "$dir/conda-meta" ]; then
    rmdir "$dir" 2> /dev/null || fail "$dir is in use for something else. Name a new folder."
  fi
  micromamba create --yes --quiet --prefix "$dir" --channel conda-forge python=3.9 pip >&2
fi

"$python" -I -c 'import sys; sys.exit(sys.version_info[:2] != (3, 9))' ||
  fail "$dir holds a Python other than 3.9, which k2's wheel needs. Name a new folder."
"$python" -I -m pip install --quiet k2==1.23.4 torch==1.13.1 'numpy<2' >&2
has_k2 || fail "k2 is installed in $dir but does not import. Delete the folder and run this again."
echo "$python"
