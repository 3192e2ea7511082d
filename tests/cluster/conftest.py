import pytest
from network import Network


@pytest.fixture
def network(lab):
    with Network(lab).built() as built:
        yield built
