"""Lessons, graded exercises and the demo. They run from a checkout and are not installed."""
