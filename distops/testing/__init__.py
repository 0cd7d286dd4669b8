"""Testing distributed code with pytest."""
