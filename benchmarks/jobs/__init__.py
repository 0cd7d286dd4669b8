"""Starting and ending jobs."""
