"""What the benchmarks share: the peers, their jobs, and timing them in turns."""
