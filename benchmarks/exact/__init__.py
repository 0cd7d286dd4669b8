"""Exact sums beside plain ones."""
