#!/usr/bin/env bash
# sbatch configs/slurm.sh JOB.toml
# Activate an environment with tokenmill first, and keep the input and output on shared storage.
# A job that is requeued, or submitted again, resumes.
# For GPUs: sbatch --gpus-per-node=4 configs/slurm.sh JOB.toml, with device = "cuda" in that file.
#SBATCH --job-name=tokenmill
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

# Without a token, anyone who can reach a Ray cluster can run code on it.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
head=$(hostname)
port=$((20000 + SLURM_JOB_ID % 10000))
gpus=${SLURM_GPUS_ON_NODE:-0}

ray start --head --port="$port" --include-dashboard=false \
    --num-cpus="$((SLURM_CPUS_PER_TASK - 1))" --num-gpus="$gpus"
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --address="$head:$port" --block \
        --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus" &
fi

# Nodes get work as they join.
tokenmill run "$1" --address "$head:$port"
