"""The real onnxruntime-gpu wheel over a simulated card. It shows placement, memory and capture, and no arithmetic."""

import pytest

from tests.cuda.simulation import Card, install


@pytest.fixture(scope="session")
def card(once):
    return Card(once(install, "card"))
