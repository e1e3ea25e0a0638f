#!/usr/bin/env bash
# Starts a server on each node, and runs a command beside it:
#   sbatch --nodes 4 deploy/train.slurm 10.0.0.0/16 python train.py
# The first argument is the nodes' network. The command finds its server, its token and rank 0's
# server in TENSORD_SERVER, TENSORD_TOKEN and TENSORD_LEADER.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail

export PEERS=$1
shift
port=${TENSORD_PORT:-7464}
TENSORD_TOKEN=$(openssl rand -hex 32)
TENSORD_LEADER=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):$port
export TENSORD_TOKEN TENSORD_LEADER TENSORD_SERVER=127.0.0.1:$port

on_each_node() {
    set -euo pipefail
    local folder data=${TENSORD_DATA_DIR:-$PWD/tensord}
    mkdir -p "$data"
    folder=$(mktemp -d)
    echo "job $TENSORD_TOKEN" >"$folder/tokens"
    coproc { # Without the braces, bash garbles this as it exports the function.
        exec tensord --listen "0.0.0.0:${TENSORD_SERVER##*:}" --peers "$PEERS" --exit-with-stdin \
            --token-file "$folder/tokens" --data-dir "$data/$SLURM_PROCID"
    }
    read -r <&"${COPROC[0]}" # It listens.
    rm -r "$folder"
    "$@"
}
export -f on_each_node
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" bash -c 'on_each_node "$@"' bash "$@"
