#!/usr/bin/env bash
# A run that outlasts its time limit, and survives preemption: sbatch resume/requeue.sbatch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Allow enough seconds before the limit for one step and one save.
#SBATCH --signal=USR1@180

export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} WORLD_SIZE=$SLURM_NTASKS
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# One task for each rank, so that Slurm's signal reaches the ranks themselves.
srun bash -c 'RANK=$SLURM_PROCID exec python -m resume.transformer'
status=$?

# After SIGUSR1 or SIGTERM, maybe_save commits a checkpoint and exits with 128 plus the signal's number.
# Only the time limit needs this: Slurm requeues a preempted job itself, and `scancel` should stay final.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
