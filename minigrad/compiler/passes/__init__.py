"""Passes that rewrite a graph into an equivalent one that is cheaper to run."""
