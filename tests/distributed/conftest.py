import pytest
from distributed_support import World


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """By size. Each starts its processes when it is first called.

    Groups leave threads behind that poll, so processes that outlived a module would slow every later test.
    """
    found = {size: World(size, tmp_path_factory.mktemp(f"world-{size}")) for size in (1, 2, 4)}
    yield found
    for world in found.values():
        world.stop()
