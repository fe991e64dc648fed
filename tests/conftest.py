"""What all the tests need."""

import signal

# Some tests press Ctrl-C. A background job starts with that signal ignored, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)
