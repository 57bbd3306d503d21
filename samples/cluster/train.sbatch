#!/bin/bash
# sbatch --gpus-per-node=8 --cpus-per-task=64 train.sbatch train.py --epochs 3
#
# The tests run this file on a real two-node Slurm 22.05, without real GPUs.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1

# Nodes, ranks, address and port come from Slurm. For a job that is longer than the time limit, see
# requeue.sbatch.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" gpulaunch --max-restarts 2 "$@"
