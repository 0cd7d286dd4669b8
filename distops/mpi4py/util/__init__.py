"""The utilities that come with mpi4py."""
