"""Starting and watching the ranks of one host. Nothing here imports NumPy."""
