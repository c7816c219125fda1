# shellcheck shell=bash
# Every script uses these helpers to print messages, and to find or install a Python for nunatak.

# A script works on the checkout that it lies in, whichever one the environment names.
NUNATAK_ROOT=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

log() { echo "$*" >&2; }
die() { log "error: $*"; exit 1; }

# A stray folder called nunatak in the current one must not pass for the package.
has_nunatak() { "$1" -c 'import sys; del sys.path[0]; import nunatak.cli' 2>/dev/null; }

# The active environment may have another checkout's library installed. Ours must come before it.
# Inside an installed package there is no shared/nunatak, and the package is the library.
use_own_library() {
  local library=$NUNATAK_ROOT/shared
  if [[ -d $library/nunatak && ${PYTHONPATH:-}: != "$library":* ]]; then
    export PYTHONPATH=$library${PYTHONPATH:+:$PYTHONPATH}
  fi
}

# `times_given FLAG WORD...` prints how often FLAG is among the words, in any of its spellings.
times_given() {
  local word count=0
  for word in "${@:2}"; do
    word=${word%%=*}
    if [[ ${word//_/-} == "${1//_/-}" ]]; then count=$((count + 1)); fi
  done
  echo "$count"
}

# `install_requirements VENV FILE` creates VENV if needed, and installs FILE unless that is done.
install_requirements() {
  local venv=$1 file=$2 wanted
  wanted=$(cd "$NUNATAK_ROOT" && { pwd; cat requirements.txt "$file" pyproject.toml; } | cksum)
  if [[ $(cat "$venv/.installed-$file" 2>/dev/null) == "$wanted" ]]; then return; fi
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))' 2>/dev/null ||
      die "nunatak needs Python 3.11.4 or newer as python3. Install it, or activate it."
    python3 -m venv "$venv" || die "cannot create $venv. On Debian or Ubuntu, install python3-venv."
  fi
  log "== Installing $file into $venv (once; the log is $venv/install.log)"
  (cd "$NUNATAK_ROOT" && "$venv/bin/python" -m pip install -r "$file") >"$venv/install.log" 2>&1 || {
    tail -n 5 "$venv/install.log" >&2
    die "pip failed; see $venv/install.log. Check the network, then run the same command."
  }
  echo "$wanted" >"$venv/.installed-$file"
}

# `asks_early_help WORD...` is true for --help before the first install, which help must not start.
asks_early_help() {
  [[ " $* " == *" --help "* || " $* " == *" --help-all "* || " $* " == *" -h "* ]] &&
    [[ -z ${NUNATAK_PYTHON:-} && ! -f $NUNATAK_ROOT/.venv/.installed-requirements.txt ]] &&
    [[ ! -f $NUNATAK_ROOT/.venv/.installed-requirements-dev.txt ]] && ! has_nunatak python3
}

# `print_early_help PROGRAM [LINES]` lists the flags of run.sh and every prepare.sh, and then LINES.
print_early_help() {
  cat <<HELP
usage: $1 [FLAGS]

The stages are 0 download, 1 manifests and features, 2 tokens and language model. run.sh goes on
with 3 train, 4 decode or synthesise, and on request 5 export.

  --corpus-dir PATH  An unpacked corpus to use in place of a download.
  --demo BOOL        Use a small corpus of synthetic speech.
  --work-dir PATH    Folder for data/ and exp/. It remembers the flags.
  --config TEXT      Training config: tiny, small, large or a YAML file.
  --stage N          First stage to run. (default: 0)
  --stop-stage N     Last stage to run.
${2:-}
The first run installs requirements.txt into .venv, unless the active Python has nunatak. After
that, --help lists the other flags too.
HELP
}

# Sets NUNATAK_PYTHON to the active environment's Python if that has nunatak, or else to the one in
# the checkout's .venv.
find_python() {
  local venv=$NUNATAK_ROOT/.venv
  if [[ -z ${NUNATAK_PYTHON:-} ]]; then
    if has_nunatak python3; then
      NUNATAK_PYTHON=$(command -v python3)
    else
      install_requirements "$venv" requirements.txt
      NUNATAK_PYTHON=$venv/bin/python
    fi
  fi
  export NUNATAK_PYTHON
  use_own_library
}
