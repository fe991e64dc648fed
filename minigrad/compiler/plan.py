from minigrad.compiler.schedule.plan import Plan  # noqa: F401
