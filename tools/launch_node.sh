#!/usr/bin/env bash
# Starts one node's ranks under torchrun. Run it once on each node.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/../shared/common.sh"

usage="usage: [MASTER_ADDR=NODE_0] [MASTER_PORT=26669] $0 NODE_RANK NUM_NODES GPUS SCRIPT [FLAGS]
GPUS is a list such as 0,1,2,3, or cpu:N for N ranks on the CPU. SCRIPT may be \`nunatak\`."
if [[ ${1:-} == -h || ${1:-} == --help ]]; then echo "$usage"; exit 0; fi
(($# >= 4)) || die "$usage"
node_rank=$1 num_nodes=$2 gpus=$3 script=$4
shift 4

if ! [[ $node_rank =~ ^[0-9]+$ && $num_nodes =~ ^[0-9]+$ ]] || ((10#$node_rank >= 10#$num_nodes)); then
  die "NODE_RANK is $node_rank and NUM_NODES is $num_nodes. Nodes count from 0 to NUM_NODES - 1."
fi
if [[ $gpus =~ ^cpu:([1-9][0-9]*)$ ]]; then
  ranks=${BASH_REMATCH[1]}
  export CUDA_VISIBLE_DEVICES=""
elif [[ $gpus =~ ^[0-9]+(,[0-9]+)*$ ]]; then
  commas=${gpus//[0-9]/}
  ranks=$((${#commas} + 1))
  export CUDA_VISIBLE_DEVICES=$gpus
else
  die "GPUS is '$gpus'. Use a list such as 0,1,2,3, or cpu:N."
fi

find_python
[[ $script == nunatak || -f $script ]] || die "$script: there is no such script."
export MASTER_ADDR=${MASTER_ADDR:-127.0.0.1} MASTER_PORT=${MASTER_PORT:-26669}
exec "$NUNATAK_PYTHON" -P -m nunatak.runtime.ranks.node "$node_rank" "$num_nodes" "$ranks" "$script" "$@"
