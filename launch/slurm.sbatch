#!/bin/bash
# From the checkout, with its environment activated: sbatch launch/slurm.sbatch
# This template has run under Slurm 22.05 with two nodes on one machine, but not on a cluster.
#SBATCH --job-name=distops-digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00
set -eu

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK DISTOPS_NUM_THREADS=$SLURM_CPUS_PER_TASK
export DISTOPS_TIMEOUT=120

# --mpi must suit the library that mpi4py loads: pmix for Open MPI, pmi2 for MPICH and Intel MPI.
# `srun --mpi=list` shows what the cluster has. Some versions of srun do not inherit --cpus-per-task.
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    python -u launch/train_digits.py --epochs 30
