"""The stand-in device is as strict as CUDA, or the tests that run on it would show nothing."""

import pytest
import stand_in
import torch

pytestmark = pytest.mark.stand_in


@pytest.mark.parametrize(
    "mistake",
    [
        pytest.param(lambda device, host: device + host, id="add"),
        pytest.param(lambda device, host: host.sum().add_(device.sum()), id="into a scalar"),
        pytest.param(lambda device, host: device @ host, id="product"),
        pytest.param(lambda device, host: torch.cat([device, host]), id="cat"),
        pytest.param(lambda device, host: host[device.long()], id="index"),
        pytest.param(lambda device, host: device.index_select(0, host[0].long()), id="select"),
        pytest.param(lambda device, host: device.normal_(generator=torch.Generator()), id="generator"),
        pytest.param(lambda device, host: device.numpy(), id="numpy"),
    ],
)
def test_what_cuda_refuses_is_refused(mistake):
    mistake(torch.ones(2, 2), torch.ones(2, 2))
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


def test_scalars_and_indices_may_stay_on_the_host_and_new_memory_is_nan():
    values = torch.arange(4.0, device="cuda")
    assert (values * torch.tensor(2.0))[torch.tensor([3, 1])].tolist() == [6, 2]
    assert values.is_cuda and values.device == torch.device("cuda", 0) and torch.empty_like(values).isnan().all()


def test_only_an_event_orders_two_streams():
    def copied(*, waits):
        source, side = torch.zeros(2, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        source += 1
        written = torch.cuda.current_stream().record_event()
        with torch.cuda.stream(side):
            if waits:
                side.wait_event(written)
            return source.tolist()

    assert (copied(waits=False), copied(waits=True)) == ([0, 0], [1, 1])


def test_a_copy_to_pinned_memory_lands_only_by_a_wait():
    host = torch.zeros(2).pin_memory().copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert host.tolist() == [0, 0]
    torch.cuda.synchronize()
    assert host.tolist() == [1, 1]


def test_the_device_draws_from_a_generator_of_its_own():
    torch.manual_seed(0)
    before, first, second = torch.get_rng_state(), *(torch.rand(3, device="cuda").tolist() for _ in range(2))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(0)
    assert first == torch.rand(3, device="cuda").tolist() != second
    assert first == torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).tolist()


def test_launches_and_syncs_are_counted():
    values = torch.ones(4, device="cuda")
    with stand_in.counting() as counts:
        total = (values.view(2, 2) * values[:2]).sum(0)
        assert (counts.launches.total(), counts.syncs.total()) == (2, 0)
        assert (total[0].item(), total.tolist(), len(total.nonzero())) == (2, [2, 2], 2)
    assert counts.syncs.total() == 3
