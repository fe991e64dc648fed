from minigrad.compiler.passes.simplify import simplify  # noqa: F401
