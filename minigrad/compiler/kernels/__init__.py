"""The kernels, written in the IR, and the steps that call them."""
