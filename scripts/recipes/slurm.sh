#!/usr/bin/env bash
# Starts Ray on the nodes of a Slurm job, and trains on it with the options given. Not yet run on a Slurm cluster.
# Submit it from a folder that all nodes share, with the project's environment active:
#
#   sbatch --nodes 6 scripts/recipes/slurm.sh --recipe grpo-70b
#
#SBATCH --job-name=async-rlhf
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@900
set -euo pipefail

# Ray runs code for anyone who reaches its port, so every process of this job gets one fresh token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# Slurm runs this script on the job's first node, which becomes the head.
head=$SLURMD_NODENAME
others=$((SLURM_JOB_NUM_NODES - 1))

# Many systems resolve their own name to 127.0.1.1, which other nodes cannot reach. So take the first address that is
# neither loopback nor link-local: as the head resolves it, as another node does, or from the head's interfaces.
reachable() { awk '$1 ~ /^[0-9.]+$/ && $1 !~ /^(0|127|169\.254)\./ && !found++ { print $1 }'; }
name=$(scontrol show node "$head" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p') || true
head_ip=${RAY_HEAD_IP:-$(getent ahostsv4 "${name:-$head}" | reachable)} || true
if [[ -z $head_ip ]] && ((others > 0)); then
    head_ip=$(srun --nodes=1 --ntasks=1 --exclude="$head" getent ahostsv4 "${name:-$head}" | reachable) || true
fi
if [[ -z $head_ip ]]; then
    head_ip=$(hostname -I | tr ' ' '\n' | reachable) || true
fi
if [[ -z $head_ip ]]; then
    echo "$head has no IPv4 address that other nodes could reach. Name one in RAY_HEAD_IP." >&2
    exit 1
fi
port=${RAY_PORT:-6379}
address=$head_ip:$port

# Slurm ends these steps, and so Ray, when this script exits.
srun --nodes=1 --ntasks=1 --nodelist="$head" --cpu-bind=none \
    ray start --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false --block &

deadline=$((SECONDS + 300))
until python -c 'import socket, sys; socket.create_connection(sys.argv[1:], 10)' "$head_ip" "$port" 2>/dev/null; do
    if ((SECONDS > deadline)); then
        echo "Ray did not start on $head within 5 minutes." >&2
        exit 1
    fi
    sleep 2
done

if ((others > 0)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$head" --cpu-bind=none \
        ray start --address="$address" --block &
fi

# A size that is left out is fitted to the nodes that have joined, so wait for them all.
python - "$address" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys
import time

import ray

ray.init(address=sys.argv[1])
deadline = time.monotonic() + 300
while (joined := sum(node["Alive"] for node in ray.nodes())) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit(f"Only {joined} of {sys.argv[2]} nodes joined Ray within 5 minutes.")
    time.sleep(2)
PYTHON

# Slurm's SIGTERM, 15 minutes before the time limit, reaches the trainer, which saves a checkpoint and exits.
exec async-rlhf train --cluster.address "$address" "$@"
