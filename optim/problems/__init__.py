"""What is minimized: a loss and its rows."""
