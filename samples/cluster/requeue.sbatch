#!/bin/bash
# A job that is longer than the time limit. Shortly before each limit it saves a checkpoint and goes
# back into the queue. The script must save on SIGTERM, and resume from its checkpoint:
#
#     sbatch --time=4:00:00 --gpus-per-node=8 --cpus-per-task=64 requeue.sbatch \
#         resume_ddp.py --checkpoint run.pt
#
# The tests run this file on a real two-node Slurm 22.05, without real GPUs.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

reserve=${SECONDS_TO_SAVE:-300}

# In an array, SLURM_JOB_ID can stand for all of its jobs.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$job" --format %e)
limit=$((end - $(date +%s) - reserve))
if ((limit <= 0)); then
    echo "give sbatch a --time of more than $reserve s; squeue gives this job's end as '$end'" >&2
    exit 2
fi

# gpulaunch stops the ranks itself: Slurm's --signal can reach DataLoader workers too, and kill them.
# With --wait=0 and --kill-on-bad-exit=0, a node that is done first does not end one that still saves.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --wait=0 --kill-on-bad-exit=0 \
    gpulaunch --max-restarts 2 --time-limit "$limit" --shutdown-timeout "$((reserve * 2 / 3))" "$@"
code=$?
if ((code == 124 && SECONDS >= limit)); then # a hang also gives 124
    scontrol requeue "$job"
fi
exit "$code"
