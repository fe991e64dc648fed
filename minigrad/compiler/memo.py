"""BRIDGE"""

from collections.abc import Callable, Hashable
from typing import Any

from minigrad.transforms.cache import remembered  # noqa: F401

_newest: dict[Any, Any] = {}


def by_name(key: Hashable, build: Callable[[], Any]) -> Any:
    """What `build()` gave for an equal key, if that was recent, or else what it gives now."""
    _newest[key] = built = _newest.pop(key, None) or build()
    for old in list(_newest)[:-32]:
        _newest.pop(old, None)
    return built
