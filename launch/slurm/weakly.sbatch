#!/bin/bash
# Training without timestamps, with one rank a GPU. Before its time limit the job saves, and requeues itself.
# `eventcap slurm` fills this in. It also runs as it is: sbatch weakly.sbatch FLAGS
#SBATCH --job-name=eventcap-weakly
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
set -euo pipefail

command=(eventcap weakly "$@")

# A rank that exits first must not cut the others short, but one that is left behind is ended.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
status=0
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 "${command[@]}" || status=$?

# Status 75 means stopped and saved. A cancelled job exits with it too, so requeue only a running one.
if ((status == 75)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
