"""Ranks on several hosts, over either engine: `mpi/` or `fabric/`. csrc/net/ moves the data."""
