"""The ops. Each primitive is one declaration; everything else is composed of primitives."""
