"""The calls that programs make every day, beside MPI."""
