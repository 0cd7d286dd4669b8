"""Plain collectives: beside MPI, in other dtypes, on shared arrays and at scale."""
