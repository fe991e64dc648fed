"""Full-batch methods that Python drives, one line search at a time."""
