"""The graph, its handle, and both modes of differentiation. Nothing here knows of the compiler."""
