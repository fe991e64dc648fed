"""What is minimized. Each kind of problem answers for its own sampling, curvature and fingerprint."""
