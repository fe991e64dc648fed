"""Modules and layers. They need only the engine, and are exported by `models`."""
