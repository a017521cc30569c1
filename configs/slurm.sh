#!/usr/bin/env bash
# One job on a Ray cluster of the allocated nodes. See docs/clusters.md.
#     sbatch configs/slurm.sh JOB.toml [OPTION...]
# Activate an environment with tokenmill first, and keep the input and output on shared storage.
# A job that is requeued, or submitted again, resumes.
# For GPUs: sbatch --gpus-per-node=4 configs/slurm.sh JOB.toml --device cuda
#SBATCH --job-name=tokenmill
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=2G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Without a token, anyone who can reach a Ray cluster can run code on it.
ray_version=$(python -c 'from importlib.metadata import version; print(version("ray"))')
if ! printf '%s\n' 2.52 "$ray_version" | sort --version-sort --check=quiet; then
    echo "Ray $ray_version has no tokens; install 2.52 or later, or use slurm_array.sh." >&2
    exit 2
fi
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0  # or it holds the nodes after the job

port=$((20000 + SLURM_JOB_ID % 10000))
address=$(hostname):$port
ray_log=slurm-$SLURM_JOB_ID.ray.out
# Ray would size itself by the whole node, and take fixed ports that another job there may hold.
node_options=(
    --block
    --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
    --object-store-memory=$((512 << 20))
    --min-worker-port=0
    --max-worker-port=0
    --dashboard-agent-listen-port=0
)
# Slurm ends a job's steps with the job. From 22.05, they do not always inherit --cpus-per-task.
step=(srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --kill-on-bad-exit=0 --wait=0)

# The head leaves a CPU for the driver.
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
    ray start --head --port="$port" --include-dashboard=false \
    --num-cpus=$((SLURM_CPUS_PER_TASK - 1)) "${node_options[@]}" &>> "$ray_log" &
head_step=$!
until ray status --address="$address" &> /dev/null; do
    if ! kill -0 "$head_step" 2> /dev/null; then
        echo "Ray did not start; see $ray_log." >&2
        exit 1
    fi
    sleep 1
done

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        ray start --address="$address" --num-cpus="$SLURM_CPUS_PER_TASK" "${node_options[@]}" \
        &>> "$ray_log" &
fi

# Nodes get work as they join.
tokenmill run "$@" --address "$address"
