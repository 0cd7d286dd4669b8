"""Jobs across hosts, over libfabric and under mpiexec."""
