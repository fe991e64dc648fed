"""Finding out why a derivative is wrong."""
