"""Jobs under mpiexec, on one host and across two."""
