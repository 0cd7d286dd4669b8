"""One rank of the programs with the seeds from FIRST up to END, which logs to FOLDER/RANK.

A program is a list of steps, each on one of its communicators. All ranks take the steps in the
same order, and none needs a send to be buffered or a collective to return early.
"""

import sys
from pathlib import Path
from random import Random

import numpy as np
from mpi4py import MPI
from mpi4py_layer.programs import communicators, moves, objects, reductions, transfers
from mpi4py_layer.programs.step import Step

STEPS = 24
ATTACHED_BYTES = 2**28  # more than all buffered sends of a program, and hardly touched
KINDS = [*transfers.STEPS * 2, *moves.STEPS, *reductions.STEPS, *objects.STEPS]


def run(seed, log):
    plan, steps = Random(seed), []
    comms = [MPI.COMM_SELF, MPI.COMM_WORLD]
    for number in range(STEPS):
        makes_one = plan.random() < 0.12
        kind = plan.choice(communicators.STEPS if makes_one else KINDS)
        comm = plan.choices(comms, [1, 8, *[4] * (len(comms) - 2)])[0]
        made = MPI.COMM_NULL
        if comm != MPI.COMM_NULL:
            steps.append(step := Step(seed, number, kind.__name__, comm, log))
            with step.naming_errors():
                made = kind(step)
        if makes_one:
            comms.append(made)
        # Until then requests stay open, across other steps and communicators.
        if plan.random() < 0.4 or number == STEPS - 1:
            while steps:
                steps.pop(Random(seed + number).randrange(len(steps))).finish()
    for comm in comms[2:]:
        if comm != MPI.COMM_NULL:
            comm.Free()
    MPI.COMM_WORLD.Barrier()  # since the next program uses the same tags


def main(folder, first, end):
    MPI.Attach_buffer(np.empty(ATTACHED_BYTES, np.uint8))
    with Path(folder, str(MPI.COMM_WORLD.rank)).open("w", buffering=1) as log:
        print(MPI.get_vendor()[0], MPI.COMM_WORLD.size, file=log)
        for seed in range(int(first), int(end)):
            run(seed, log)
    MPI.Detach_buffer()


main(*sys.argv[1:])
