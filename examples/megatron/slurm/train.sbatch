#!/bin/bash
# `dfm train` on several nodes. Every argument goes to dfm; sbatch's own options override the lines below.
#
#   sbatch --nodes 4 examples/megatron/slurm/train.sbatch --config-file wan.yaml checkpoint.save=/shared/runs/wan
#
# Submit from a shell in which `dfm` is on the PATH. The dataset and the run folder must be on a shared file system.
# Ten minutes before the time limit the run saves and ends. Submit the same command again to resume it: jobs of one
# name wait for each other, so several can be queued at once.

#SBATCH --job-name=dfm
#SBATCH --dependency=singleton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@600

set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR="${nodes[0]}" MASTER_PORT="${MASTER_PORT:-29500}"

# One task a GPU, and no torchrun: it would kill the ranks 30 seconds after the signal, in the middle of the save.
srun --kill-on-bad-exit bash -c \
    'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec dfm train "$@"' dfm "$@"
