"""Random valid MPI programs, in plain mpi4py, whose ranks log all that MPI defines."""
