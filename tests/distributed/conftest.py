import pytest
from distributed.ranks import Ranks


@pytest.fixture(scope="session")
def group():
    """Gives a group of so many processes. It is started once, unless a case fails in it."""
    groups = {}

    def get(size, backend="gloo"):
        if (size, backend) not in groups or not groups[size, backend].is_open:
            groups[size, backend] = Ranks(size, backend=backend)
        return groups[size, backend]

    yield get
    for each in groups.values():
        each.close()


@pytest.fixture
def two(group):
    return group(2)


@pytest.fixture
def four(group):
    return group(4)
