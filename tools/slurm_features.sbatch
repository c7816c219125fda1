#!/usr/bin/env bash
# Computes features on the tasks of a Slurm array, which share the work folder's disk.
#
#   egs/librispeech/ASR/prepare.sh --corpus-dir D --work-dir W --features none
#   sbatch --wait --array 1-16 --cpus-per-task 8 \
#     tools/slurm_features.sbatch egs/librispeech/ASR/prepare.sh --work-dir W
#   egs/librispeech/ASR/prepare.sh --work-dir W
#
# To restart, submit it again, with an array of any size: finished shards are kept.
#SBATCH --job-name=nunatak-features
#SBATCH --requeue
set -euo pipefail

tasks=${SLURM_ARRAY_TASK_COUNT:-0} first=${SLURM_ARRAY_TASK_MIN:-0}
if (($# == 0 || tasks != ${SLURM_ARRAY_TASK_MAX:-0} - first + 1)); then
  echo "usage: sbatch --array 1-N [SLURM FLAGS] tools/slurm_features.sbatch PREPARE_SH [FLAGS]" >&2
  exit 2
fi
[[ " $* " =~ \ --num[-_]jobs[\ =] ]] || set -- "$@" --num-jobs "${SLURM_CPUS_PER_TASK:-1}"
exec bash "$@" --features "$((SLURM_ARRAY_TASK_ID - first + 1))/$tasks"
