import gc
import os
import signal

import pytest
import torch
import transformers
from stand_in.child import delegate

from support import save_stock

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Tiny models gain nothing from threads, and spinning threads slow every other process.
torch.set_num_threads(1)
transformers.utils.logging.disable_progress_bar()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored


def pytest_collection_modifyitems(items):
    gc.freeze()  # or each collection would walk all that the imports made
    for item in items:
        if item.get_closest_marker("stand_in"):
            delegate(item)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("hub") and not os.environ.get("PAGEMOE_TEST_HUB"):
            item.add_marker(pytest.mark.skip(reason=f"downloads {GRANITE}; set PAGEMOE_TEST_HUB=1 to run"))
        if item.get_closest_marker("install") and not os.environ.get("PAGEMOE_TEST_INSTALL"):
            item.add_marker(pytest.mark.skip(reason="builds and installs the package; set PAGEMOE_TEST_INSTALL=1"))


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings complain of objects that outlive them


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Tests that were not written for a GPU, and their fixtures and children, must not find one by `--device auto`."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and not any(map(item.get_closest_marker, ("cuda", "kernels", "stand_in"))):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            for name, answer in (("is_available", False), ("is_initialized", False), ("device_count", 0)):
                patch.setattr(torch.cuda, name, lambda answer=answer: answer)
        return (yield)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def granite():
    return GRANITE


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """An fp32 Qwen3-MoE of 2 layers of 8 experts, one tensor per expert. Tests must not change it."""
    return save_stock(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_bf16(tmp_path_factory):
    return save_stock(tmp_path_factory.mktemp("tiny-bf16"), "granitemoe", dtype=torch.bfloat16)


@pytest.fixture(scope="session")
def talker(tiny, tmp_path_factory):
    """`tiny` with a chat template."""
    from serving_support import with_template

    return with_template(tiny, tmp_path_factory.mktemp("talker") / "model")


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    from published_support import local_hub

    with local_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub
