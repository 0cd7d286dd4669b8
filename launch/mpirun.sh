#!/bin/sh
# Runs a program on the hosts of a hostfile, with MPICH's or Intel MPI's mpirun:
#
#     launch/mpirun.sh launch/hostfile 2 launch/train_digits.py --epochs 30
#
# Open MPI's takes the same options, but must be told which variables to send:
# add -x OMP_NUM_THREADS -x DISTOPS_NUM_THREADS -x DISTOPS_TIMEOUT, and as root --allow-run-as-root.
set -eu

if [ $# -lt 3 ]; then
    echo "usage: $0 HOSTFILE RANKS SCRIPT [ARGS ...]" >&2
    exit 2
fi
hostfile=$1 ranks=$2
shift 2

# Threads for each rank: a host's cores divided by its ranks.
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
export DISTOPS_NUM_THREADS="${DISTOPS_NUM_THREADS:-$OMP_NUM_THREADS}"
export DISTOPS_TIMEOUT="${DISTOPS_TIMEOUT:-120}"

# Python's full path, since other hosts have not activated this environment.
exec mpirun -machinefile "$hostfile" -n "$ranks" "$(command -v python)" -u "$@"
