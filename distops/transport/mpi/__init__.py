"""Ranks that MPI joins. MPI only moves the bytes."""
