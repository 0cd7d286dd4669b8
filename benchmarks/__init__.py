"""Measurements of distops, alone and beside its peers. Run them from the root of a checkout."""
