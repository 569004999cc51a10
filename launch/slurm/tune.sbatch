#!/bin/bash
# A Ray Tune sweep, on a Ray cluster of the job's nodes. Before its time limit the job requeues itself.
# `eventcap slurm` fills this in. It also runs as it is: sbatch tune.sbatch lambda FLAGS
#SBATCH --job-name=eventcap-tune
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

command=(eventcap tune "$@")

# Ray reports to its makers unless told not to, and takes work from anyone unless it has a token.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

# It also probes the clouds' metadata addresses, unless its home holds a cluster config.
ray_home=$(mktemp -d "$PWD/.ray-home.XXXXXX")
echo '{}' >"$ray_home/ray_bootstrap_config.yaml"

# Ray's processes are steps of this job, so Slurm ends them with it.
steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; rm -rf "$ray_home"' EXIT

cpus=$((SLURM_CPUS_PER_TASK * SLURM_NTASKS / SLURM_JOB_NUM_NODES))
start_ray() {
  srun --nodes=1 --ntasks=1 --ntasks-per-node=1 --nodelist="$1" --cpus-per-task="$cpus" \
    env HOME="$ray_home" ray start --block --num-cpus="$cpus" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" "${@:2}" &
  steps+=($!)
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((6400 + SLURM_JOB_ID % 1000))
export RAY_ADDRESS=${nodes[0]}:$port
start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false --disable-usage-stats
until (: <"/dev/tcp/${nodes[0]}/$port") 2>/dev/null; do
  if ((SECONDS > 120)); then
    echo "error: Ray's head did not start on ${nodes[0]}. See its messages above." >&2
    exit 1
  fi
  sleep 1
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$RAY_ADDRESS"
done

# Slurm's warning signal would kill Ray, so only this script gets it, and passes it on to the sweep.
"${command[@]}" &
sweep=$!
warned=0
trap 'warned=1; kill -USR1 "$sweep" 2>/dev/null || true' USR1
while kill -0 "$sweep" 2>/dev/null; do
  wait "$sweep" || true # a signal ends the wait early
done
status=0
wait "$sweep" || status=$?

# Status 75 means stopped and saved. A cancelled job may exit with it too, so requeue only a running one.
if ((status == 75 || (warned && status != 0))) &&
  [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
