import pytest
from quant_support import save_wide

from pagemoe.serving import model_runner
from pagemoe.serving.service import Service
from support import FAMILIES, save_stock


@pytest.fixture
def open_service():
    opened = []

    def open_service(folder, **options):
        defaults = {"device": "cpu", "resident": 3, "max_batch": 4, "max_queue": 16, "max_context": 128}
        opened.append(Service(str(folder), **defaults | options))
        opened[-1].warm_up()
        return opened[-1]

    yield open_service
    for service in opened:
        service.close()


@pytest.fixture(scope="session", params=[*model_runner.FAMILIES, "sliding"])
def family(request, tmp_path_factory):
    name, changes = ("mixtral", {"sliding_window": 5}) if request.param == "sliding" else (request.param, {})
    assert name in FAMILIES
    return request.param, save_stock(tmp_path_factory.mktemp(name), name, **changes)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("wide"), "qwen3_moe")
