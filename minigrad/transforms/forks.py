"""A forked child has only one thread, and would wait for ever on any lock that another held: LLVM's, or an import's."""

import os
import threading

lock = threading.RLock()  # held while the compiler is loaded or at work; a fork waits for it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
