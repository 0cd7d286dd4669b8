"""What the host offers: its cores and memory, and who else is on it."""
