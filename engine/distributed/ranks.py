"""The ranks of a job, and the groups that they form."""

import os
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from pagemoe.distributed.all_to_all import share_of
from pagemoe.distributed.following import follow, leading
from pagemoe.distributed.gradients import reduce_pages
from pagemoe.distributed.group import Group, RankLost, in_contact
from pagemoe.distributed.lanes import LaneCounts, Lanes
from pagemoe.distributed.layer import ExpertParallelLayer
from pagemoe.distributed.padding import Padding
from pagemoe.distributed.zero import SharedTrunk
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.module import ExpertsModule
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.parallel import PARALLEL_ATTRIBUTE, ParallelContext, Result
from pagemoe.models.loss import IGNORED
from pagemoe.models.paged import PagedModel, paged_models_in
from pagemoe.options import Parallelism
from pagemoe.pager.errors import PagemoeError
from pagemoe.torch_internals import transforms_active


def start_process_group(device: torch.device, timeout: float) -> bool:
    """Join the job that torchrun describes, or else make one of this process alone. False if there already is one."""
    if not dist.is_available():
        raise PagemoeError("this build of torch has no torch.distributed")
    if device.type == "cuda":
        torch.cuda.set_device(device)  # NCCL's barrier uses the current one
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # or a timeout aborts the process, and raises nothing
    if dist.is_initialized():
        return False
    backend, limit = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=timeout)
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    try:
        dist.init_process_group(backend, timeout=limit, **alone)
    except (RuntimeError, ValueError) as error:
        raise PagemoeError(f"cannot join the other ranks: {str(error).splitlines()[0]}") from error
    return True


class Ranks(ParallelContext):
    """Consecutive ranks are lanes of one another, and consecutive ranks divide a layer's experts.

    The two groupings are independent. The public members are those that docs/api.md lists under `distribute`.
    """

    def __init__(self, settings: Parallelism, device: torch.device) -> None:
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), device
        self.expert_parallel, self._settings = settings.expert_parallel, settings
        self._meshes: dict[int, tuple[Group, Group]] = {}
        self.world = self._mesh(1)[0]
        self.agree({name: getattr(settings, name) for name in vars(settings) if name != "timeout"})
        settings.check_divides(self.size)
        for width in range(1, self.expert_parallel + 1):  # now, so that placing a pager needs no other rank
            if self.expert_parallel % width == 0:
                self._mesh(width)
        self._data, lanes = self._mesh(settings.lanes)
        self.data_rank, self.data_size = self._data.rank, self._data.size
        self.lanes = Lanes(lanes, check_coverage=settings.check_coverage, check_routing=settings.check_routing)
        self.neighbours = self.gather(socket.gethostname()).count(socket.gethostname())
        self.padding = Padding(always=lanes.size > 1)
        self.trunk: SharedTrunk | None = None  # that of the newest optimiser

    def share(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        counts = {len(value) if isinstance(value, Tensor) and value.dim() else None for value in batch.values()}
        if len(counts) != 1 or (count := counts.pop()) is None:
            raise PagemoeError("share takes a dict of tensors that all have the same number of rows")
        rows = share_of(count, self.data_rank, self.data_size)
        if rows or "input_ids" not in batch:
            return {name: value[rows.start : rows.stop] for name, value in batch.items()}
        # transformers refuses an empty batch, and the other ranks need this one's experts: it gets a row of padding.
        filler = {name: value[:1] for name, value in batch.items()}
        labels = {name: torch.full_like(filler[name], IGNORED) for name in ("labels", "shift_labels") if name in batch}
        return filler | labels | {"attention_mask": torch.zeros_like(filler["input_ids"])}

    def held(self, experts: ExpertsModule) -> range:
        return _wrapper_of(experts).local.held

    def lane_counts(self, experts: ExpertsModule) -> LaneCounts:
        return _wrapper_of(experts).lane_counts

    def groups_for(self, experts: int) -> tuple[Group, Group]:
        """The replicas and the holders of a layer: as many holders as divide `expert_parallel` and each get one."""
        widths = range(1, min(experts, self.expert_parallel) + 1)
        return self._meshes[max(width for width in widths if self.expert_parallel % width == 0)]

    def owned(self, layer: ExpertLayer) -> range:
        return layer.held if self.groups_for(layer.count)[0].rank == 0 else range(0)

    def will_hold(self, experts: int) -> range:
        holders = self.groups_for(experts)[1]
        return share_of(experts, holders.rank, holders.size)

    def check_placeable(self, pager: ExpertPager) -> None:
        if pager.is_wrapped:
            raise PagemoeError("experts that are remote, or already distributed, cannot be spread over ranks")
        if pager.guard.paged() is not None:
            raise PagemoeError("call distribute before making the optimiser or the Trainer")

    def place(self, pager: ExpertPager) -> None:
        self.check_placeable(pager)
        for layer in pager.layers.values():
            pager.dispatchers[layer.index] = ExpertParallelLayer(layer, self)
            pager.cache.hold_only(layer.index, self.will_hold(layer.count))
        pager.parallel, pager.cache.planner.neighbours = self, self.neighbours
        pager.cache.planner.is_alone = False
        if self.size > 1:
            pager.guard.guard_trunk()

    def adopt(self, model: nn.Module) -> None:
        setattr(model, PARALLEL_ATTRIBUTE, self)
        for built in paged_models_in(model):
            self.padding.watch(built)

    def share_trunk(self, parameters: list[Tensor]) -> SharedTrunk:
        self.agree({"trainable parameters": [[list(p.shape), str(p.dtype)] for p in parameters]})
        if self.trunk is not None:
            self.trunk.close()
        self.trunk = SharedTrunk(parameters, self.world, self._settings.zero_stage)
        return self.trunk

    def reduce_experts(self, pager: ExpertPager) -> None:
        with pager.cache.in_use():
            pager.cache.gradients.refresh()
            for layer in pager.layers.values():
                reduce_pages(layer, self.groups_for(layer.count)[0])

    def check_unreplicated(self, pager: ExpertPager) -> None:
        if any(self.groups_for(layer.count)[0].size > 1 for layer in pager.layers.values()):
            raise PagemoeError(
                "stepping in backward cannot wait for an expert's replicas; turn it off, or make expert "
                f"parallelism {self.size}, with at least that many experts in each layer"
            )

    def lead(self, model: PagedModel, work: Callable[[], Result]) -> Result | None:
        if not self.leads:
            follow(self.world, model)
            return None
        with leading(self.world, model):
            return work()

    def gather(self, value: Any) -> list[Any]:
        return self.world.gather(value)

    def pooled(self, values: Tensor) -> Tensor:
        if transforms_active():
            return values
        # Each rank differentiates only its own part, and gradients are then averaged, not summed.
        return self.world.sum_(values.detach().clone()) + self.size * (values - values.detach())

    def by_data_rank(self, values: Tensor) -> Tensor:
        return self._data.stack(values)

    def agree(self, values: Mapping[str, Any]) -> None:
        first, *others = self.gather(dict(values))
        for rank, theirs in enumerate(others, 1):
            for name in first:
                if theirs.get(name) != first[name]:
                    shown = f" ({first[name]} and {theirs.get(name)})" if isinstance(first[name], int | float) else ""
                    raise PagemoeError(f"ranks 0 and {rank} differ in their {name}{shown}; start every rank alike")

    def meet_in(self, folder: Path) -> str:
        # The name is new each time, so a rank that outlived an earlier job cannot overwrite this one's files.
        job = self.gather(secrets.token_hex(4))[0]
        probe = folder / f".probe-{job}"
        with self.together():
            if self.leads:
                probe.touch()
        seen = self.gather(probe.exists())
        if self.leads:
            probe.unlink()
        if not all(seen):
            raise PagemoeError(
                f"rank {seen.index(False)} does not see rank 0's run folder; put it on a file system that all share"
            )
        return f"-{job}-{self.rank}"

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except RankLost:
            raise
        except (PagemoeError, OSError) as error:
            self.gather(str(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise PagemoeError(f"on rank {rank}: {failure}")

    def _mesh(self, width: int) -> tuple[Group, Group]:
        """This rank's column and row, when the ranks stand in rows of `width`."""
        if width not in self._meshes:
            names = ("column", "row")
            # Naming the back end makes new groups, so the caller's own keep their timeout and their order of messages.
            backends: dict[Any, Any] = dict.fromkeys(names, str(dist.get_backend()))
            with in_contact():
                shape = (self.size // width, width)
                mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names, backend_override=backends)
            column, row = (Group(mesh.get_group(name), self.device) for name in names)
            for group in (column, row):
                group.group.set_timeout(timedelta(seconds=self._settings.timeout))
            self._meshes[width] = column, row
        return self._meshes[width]


def _wrapper_of(experts: object) -> ExpertParallelLayer:
    if not isinstance(wrapper := getattr(experts, "dispatcher", None), ExpertParallelLayer):
        raise PagemoeError("these are not experts of the model that was distributed")
    return wrapper
