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
# Five minutes before the limit. B: sends it to this shell only; it would kill a rank with no handler.
#SBATCH --signal=B:USR1@300

out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# In the background, since bash runs a trap only between commands. With --wait=0 and
# --kill-on-bad-exit=0, a node that is done first does not end one that still saves.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --wait=0 --kill-on-bad-exit=0 \
    gpulaunch --max-restarts 2 --shutdown-timeout 280 "$@" &
step=$!
wait "$step"
code=$?
if [[ $out_of_time ]]; then # the signal has interrupted the first wait
    wait "$step"
    code=$?
    ((code == 0)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
