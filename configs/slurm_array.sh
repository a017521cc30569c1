#!/usr/bin/env bash
# One job as a Slurm array of 100 shares, with no Ray. See docs/clusters.md.
#     sbatch --array=0-99 configs/slurm_array.sh 100 JOB.toml [OPTION...]
# To run again only the shares that failed, give the same count:
#     sbatch --array=7,31 configs/slurm_array.sh 100 JOB.toml [OPTION...]
# Activate an environment with tokenmill first, and keep the input and output on shared storage.
# For GPUs, give sbatch --gpus=1, and the option --device cuda.
#SBATCH --job-name=tokenmill
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# SLURM_ARRAY_TASK_COUNT and _MIN describe only this submission, which may be of one share.
if [[ -z ${SLURM_ARRAY_TASK_ID:-} || ! ${1:-} =~ ^[1-9][0-9]*$ || $# -lt 2 ]]; then
    echo "Give the count of shares: sbatch --array=0-99 slurm_array.sh 100 JOB.toml" >&2
    exit 2
fi
shares=$1
shift
share=$((SLURM_ARRAY_TASK_ID % shares))  # so --array=1-100 works too

exec tokenmill run "$@" --array "$share/$shares" --threads "$SLURM_CPUS_PER_TASK"
