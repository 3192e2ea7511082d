#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=12:00:00
# Five minutes before the time limit, ranks that handle SIGUSR1 get it and can save.
#SBATCH --signal=USR1@300

srun ddplaunch --max-restarts 3 train.py --checkpoint last.pt
