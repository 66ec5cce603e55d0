import pytest


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    """Verifying the whole models after every pass would double the time."""
    monkeypatch.delenv("IPUSIM_VERIFY")
