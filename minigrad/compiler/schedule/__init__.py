"""From a graph to steps in order: which ops share a loop, which steps threads share, and where each array lies."""
