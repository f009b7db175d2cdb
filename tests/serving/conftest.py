import pytest
from mixer_support import MIXERS, save_kind
from quant_support import save_wide

from pagemoe.serving.service import Service
from support import FAMILIES


@pytest.fixture
def open_service():
    opened = []

    def open_service(folder, change=None, **options):
        defaults = {"device": "cpu", "resident": 3, "max_batch": 4, "max_queue": 16, "max_context": 128}
        opened.append(Service(str(folder), **defaults | options))
        if change:
            change(opened[-1].model)
        opened[-1].warm_up()
        return opened[-1]

    yield open_service
    for service in opened:
        service.close()


@pytest.fixture(scope="session", params=[*FAMILIES, *(name for name in MIXERS if name not in FAMILIES)])
def family(request, tmp_path_factory):
    return request.param, save_kind(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("wide"), "qwen3_moe")
