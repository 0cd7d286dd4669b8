#!/bin/bash
# From the checkout, with an environment that has distops[fabric]: sbatch launch/slurm.sbatch
# This template has run under Slurm 22.05 with two nodes on one machine, but not on a cluster.
#SBATCH --job-name=distops-digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00
set -eu

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK DISTOPS_NUM_THREADS=$SLURM_CPUS_PER_TASK
export DISTOPS_TIMEOUT=120

# With --mpi=none the nodes are joined over TCP. For RDMA use MPI, with the flag that suits the
# library that mpi4py loads: --mpi=pmix for Open MPI, --mpi=pmi2 for MPICH and Intel MPI.
# Some versions of srun do not inherit --cpus-per-task.
srun --mpi=none --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    python -u launch/train_digits.py --epochs 30
