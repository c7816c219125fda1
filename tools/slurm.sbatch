#!/usr/bin/env bash
# Trains with one task per GPU. Before the time limit, and on pre-emption, it saves and requeues.
#
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 \
#     tools/slurm.sbatch egs/librispeech/ASR/train.py --config large
#
# Submit it from an environment that has nunatak, or from the checkout's root after ./run.sh.
#SBATCH --job-name=nunatak
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -uo pipefail

UNFINISHED=75 # train.py's exit status after it has saved and stopped early
if (($# == 0)); then
  echo "usage: sbatch [SLURM FLAGS] tools/slurm.sbatch SCRIPT [FLAGS]" >&2
  exit 2
fi

# Slurm runs a copy of this file, so it cannot find the checkout from its own path.
python=${NUNATAK_PYTHON:-python3}
if ! "$python" -P -c 'import nunatak' 2>/dev/null; then
  python=${SLURM_SUBMIT_DIR:-.}/.venv/bin/python
  if [[ ! -x $python ]]; then
    echo "error: found no Python with nunatak. Activate its environment, then submit again." >&2
    exit 1
  fi
fi
# The library is that of the checkout in which the script lies, or else of the one submitted from.
for root in "$(dirname "$1")/../../.." "${SLURM_SUBMIT_DIR:-.}"; do
  if [[ -f $root/shared/nunatak/__init__.py ]]; then
    PYTHONPATH=$(realpath "$root/shared")${PYTHONPATH:+:$PYTHONPATH}
    export PYTHONPATH
    break
  fi
done
if [[ $1 == nunatak ]]; then set -- -m "$@"; fi

was_signalled=false
trap 'was_signalled=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1 TERM

# --gpus-per-task would hide each task's GPU from the others, and NCCL must see them all.
gpus=
if [[ -n ${SLURM_GPUS_PER_TASK:-} ]]; then
  gpus=--gpus-per-node=$SLURM_GPUS_ON_NODE
  unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND
fi
srun ${gpus:+"$gpus"} ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  "$python" "$@" &
srun_id=$!
# A signal ends `wait` early, while the ranks are still saving.
while kill -0 "$srun_id" 2>/dev/null; do wait "$srun_id"; done
wait "$srun_id"
status=$?

# After scancel the job is no longer RUNNING, and must stay cancelled.
if ((status == UNFINISHED)) || { ((status != 0)) && $was_signalled; }; then
  if [[ $(squeue --noheader --job "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    echo "Training is unfinished; requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
