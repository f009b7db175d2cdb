"""The context that a service chooses when it is given none."""

import pytest

from pagemoe.memory.needs import Trunk
from pagemoe.units import MIB


def test_the_default_context_is_32768_or_what_the_model_and_the_cache_allow(talker, tiny, open_service):
    services = [open_service(talker, max_context=None), open_service(talker, max_context=None, cache_tokens=5000)]
    services.append(open_service(tiny, max_context=None))
    longest = services[-1].model.config.max_position_embeddings
    found = [(service.scheduler.limits.context, service.lowered_from) for service in services]
    assert found == [(32768, None), (5000, None), (min(longest, 32768), None)]


@pytest.mark.parametrize(("per_token", "context"), [(4096, 16384), (10_000, 8192), (40_000, 4096)])
def test_it_is_lowered_while_the_caches_take_a_quarter_of_the_budget(
    talker, open_service, monkeypatch, per_token, context
):
    monkeypatch.setattr(Trunk, "cache_bytes", lambda _, tokens, sequences=1: tokens * per_token)
    service = open_service(talker, max_context=None, device_memory=1024 * MIB)  # it holds three contexts
    assert (service.scheduler.limits.context, service.lowered_from) == (context, 32768)
