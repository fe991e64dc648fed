"""From the kernel IR to machine code for this processor, and the threads that run it."""
