"""Methods whose step is pure tensor code, so that a whole loop of them compiles."""
