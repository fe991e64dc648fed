"""From what users hold to the rows of a step: checks, sources of rows and noise, and Dask's chunks."""
