#!/bin/bash
# extract, prepare, predict, align or caption, shared out among the ranks and the tasks of a job array.
# `eventcap slurm` fills this in. It also runs as it is: sbatch --array=1-8 parts.sbatch extract FLAGS
#SBATCH --job-name=eventcap-parts
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
set -euo pipefail

command=(eventcap "$@")

job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  command+=(--part "$SLURM_ARRAY_TASK_ID/${parts:-$SLURM_ARRAY_TASK_COUNT}")
fi

# A part resumes after any kill, so before the time limit the job simply requeues itself.
trap 'echo "Requeueing before the time limit."; scontrol requeue "$job"' USR1

# The ranks finish at different times, and one that fails must not cut the others short.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 "${command[@]}" &
wait $!
