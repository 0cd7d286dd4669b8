"""The deadlock campaign: random programs, and a model that knows how they can end."""
