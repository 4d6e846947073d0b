import pytest
from faults import Reads


@pytest.fixture
def reads(monkeypatch):
    yield (watched := Reads(monkeypatch))
    watched.release.set()
