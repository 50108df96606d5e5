#!/usr/bin/env bash
# Trains with `trainer launch`, saves five minutes before the time limit, and queues the job again.
# Usage: source scripts/env.sh; sbatch [OPTIONS] scripts/slurm/launch.sbatch CONFIG [FLAGS OF trainer launch...]
#SBATCH --job-name=trainer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

trainer launch --config "$@" &
launcher=$!
trap 'signalled=1; kill -USR1 "$launcher"' USR1

# A trapped signal ends `wait` early, with the launcher still saving.
signalled=1
while ((signalled)); do
  signalled=0
  wait "$launcher"
  status=$?
done
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
