"""What running a network costs."""
