#!/usr/bin/env bash
# Trains in a Slurm allocation. Its arguments are those of `shardlm train`:
#
#   sbatch --nodes 3 train.sbatch --data chats.jsonl --output out --steps 500
#
# It saves before its time runs out. Submit it again to continue, on any number of nodes.
# After a lost node or a pre-emption it is queued again, and goes on from its last checkpoint.
#SBATCH --job-name=shardlm
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=1:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# MPICH speaks pmi2, and Open MPI pmix. The ranks divide each node's cores among themselves.
status=0
srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --distribution=block --whole --cpu-bind=none --kill-on-bad-exit \
  shardlm train --strategy fsdp --save-every 100 --resume "$@" || status=$?

# shardlm notices a lost node long before Slurm does, which does not requeue a job that has failed.
case $status in
  0 | 2 | 130 | 143) ;; # Done or saved, bad input, or stopped on purpose.
  *) if ((${SLURM_RESTART_COUNT:-0} < 5)); then scontrol requeue "$SLURM_JOB_ID"; fi ;;
esac
exit "$status"
