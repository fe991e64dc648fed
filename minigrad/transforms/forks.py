"""A forked child has only one thread, and would wait for ever on any lock that another held: LLVM's, or an import's."""

# These take locks of their own before a fork, and the compiler may need those to finish its work. The handler that
# was registered last runs first, so ours must come after theirs.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading

lock = threading.RLock()  # held while the compiler is loaded or at work; a fork waits for it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
