import pytest


@pytest.fixture(autouse=True)
def no_remembered_programs(monkeypatch):
    """Many tests change the cost model, so none may find a program that another has planned."""
    monkeypatch.setattr("minigrad.transforms.cache._built", {})
    monkeypatch.setattr("minigrad.transforms.cache._entries", {})
