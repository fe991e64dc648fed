from minigrad.compiler.cpu.ir import FIRST  # noqa: F401
from minigrad.compiler.schedule.memory import aligned_empty  # noqa: F401
