"""Transforms of functions that work on a traced graph: `jit`, `vmap`, control flow, and rules of your own."""
