from minigrad.compiler.schedule.fusion import fuse  # noqa: F401
