"""A run takes steps and tells where it stands. When to look and when to stop is for the driver to decide."""
