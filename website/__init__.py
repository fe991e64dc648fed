"""The static site: `make site`. It is built from a checkout and is not installed."""
