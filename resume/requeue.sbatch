#!/usr/bin/env bash
# A run that outlasts its time limit, preemption, crashes and a lost node: sbatch resume/requeue.sbatch
#
# Three nodes train, and the fourth is a spare. With --no-kill the job keeps its other nodes when one fails.
#SBATCH --nodes=4
#SBATCH --no-kill
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# This script gets SIGUSR1 three minutes before the limit. That must be enough for one step and one save.
#SBATCH --signal=B:USR1@180

export TRAINING_NODES=3 RANKS_PER_NODE=1
MOST_STARTS=5

# A folder on each node's own disk, which Slurm does not empty when the job ends.
export LOCAL_DIR=${LOCAL_DIR:-/var/tmp/ckptio-$USER}
# How long torchrun waits for its ranks after SIGTERM. Older releases of torch always wait 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150

# srun runs this once on each node that trains.
train() {
    local first_node
    first_node=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1)
    exec torchrun --nnodes "$TRAINING_NODES" --nproc-per-node "$RANKS_PER_NODE" \
        --node-rank "$SLURM_NODEID" --master-addr "$first_node" -m resume.transformer
}
export -f train

# Only the time limit needs this: Slurm requeues a preempted job itself, and `scancel` should stay final.
stop_and_requeue() {
    # This reaches the step, not this script. maybe_save commits a checkpoint, and the ranks exit.
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap stop_and_requeue USR1

for _ in $(seq "$MOST_STARTS"); do
    # In the background, since bash runs no trap while it waits for a command in the foreground.
    srun --nodes="$TRAINING_NODES" --ntasks="$TRAINING_NODES" --ntasks-per-node=1 --kill-on-bad-exit bash -c train &
    wait $! && exit
done
exit 1
