#!/usr/bin/env bash
# Trains with one Slurm task for each GPU, saves five minutes before the time limit, and queues the job again.
# Usage: source scripts/env.sh; sbatch [OPTIONS] scripts/slurm/srun.sbatch CONFIG [FLAGS OF trainer train...]
#SBATCH --job-name=trainer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# The signal goes to the tasks, not to this script. Some versions of srun do not inherit --cpus-per-task.
srun --mpi=pmix --kill-on-bad-exit=1 --cpu-bind=cores --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  trainer train --config "$@"
status=$?
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
