from minigrad.compiler.schedule.lowering import lower  # noqa: F401
