"""The compiler: simplify a graph, fuse it into loops, lay out its memory, and turn its kernels into machine code."""
