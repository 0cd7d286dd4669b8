"""What layers do. Each kind is an immutable `Op`, whose module holds all its rules."""
