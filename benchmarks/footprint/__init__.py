"""What calls cost besides their time."""
