#!/bin/bash
# A run that outlives its time limit, in slices of 12 hours.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=12:00:00
# The warning, five minutes before the limit. Ranks that handle SIGUSR1 get it and can save.
#SBATCH --signal=USR1@300
# Let Slurm requeue the job, and keep the earlier slices' output.
#SBATCH --requeue
#SBATCH --open-mode=append

# Outlast scancel's SIGTERM until srun has ended, or the last screen never reaches the log.
trap exit TERM

# train.py resumes from last.pt if that exists. A script that must be told needs --restart-args "--resume last.pt".
srun ddplaunch --requeue --max-restarts 3 train.py --checkpoint last.pt
