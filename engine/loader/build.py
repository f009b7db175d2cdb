"""`build_paged`: a transformers model with its experts left on disk."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.adapter_layout import locate_adapter
from pagemoe.checkpoint.folder import check_supported, usual_type
from pagemoe.checkpoint.source import Source, open_source
from pagemoe.checkpoint.stored import check_stored, load_trunk, open_stored, skeleton_for
from pagemoe.decode.cpu.linear import speed_up_linears
from pagemoe.decode.cpu.runner import FusedDecoding
from pagemoe.decode.graphs.runner import GraphDecoding
from pagemoe.decode.route_predictor import attach_predictors
from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.pager import ExpertPager
from pagemoe.loader.model import PagedCausalLM, paged_class
from pagemoe.memory.machine import resolve_device
from pagemoe.memory.needs import DEFAULT_CONTEXT, Budget, StateSpecs, Training, Trunk, Workload
from pagemoe.memory.plan import WINDOW, Alternatives, halvings
from pagemoe.models.attention import attend_in_blocks
from pagemoe.models.delta_prefill import speed_up_delta_nets
from pagemoe.models.layer import ModelExperts, router_beside
from pagemoe.models.lora import adapt_trunk, adapter_pages, is_adapter
from pagemoe.models.paged import Provenance
from pagemoe.models.peft_adapter import PeftAdapter
from pagemoe.models.quantised_trunk import convert_modules
from pagemoe.models.restore import restore_source
from pagemoe.models.sizing import measure_trunk
from pagemoe.options import DISPATCHES, DTYPES, METHODS, LoraConfig, check_choice, check_count, check_type
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.remote.layer import Servers
from pagemoe.torch_internals import version_of
from pagemoe.units import parse_size

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def build_paged(
    source: str | os.PathLike[str],
    device: str | torch.device = "auto",
    *,
    resident: int | str | None = None,
    device_memory: int | str | None = None,
    host_memory: int | str | None = None,
    max_context: int | None = None,
    dtype: str | torch.dtype = "auto",
    dispatch: str = "grouped",
    trainable: str | None = "all",
    lora: LoraConfig | None = None,
    workdir: str | os.PathLike[str] | None = None,
    remote: Iterable[str] = (),
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> PagedCausalLM:
    """Load a hub id, a checkpoint folder or a run folder. docs/api.md describes the arguments."""
    return ModelLoader(**locals()).build()


def build_for_one_pass(source: str | os.PathLike[str], **options: Any) -> PagedCausalLM:
    """A model to be copied out. Each expert is read once, so only a budget that was asked for is filled."""
    if not any(options.get(name) for name in ("resident", "device_memory", "host_memory")):
        options["resident"] = WINDOW
    options["remote"] = ()
    return ModelLoader(source, trainable=None, **options).build(Workload())


class ModelLoader:
    """A model that has been checked and measured, but not yet loaded."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        device: str | torch.device = "auto",
        *,
        resident: int | str | None = None,
        device_memory: int | str | None = None,
        host_memory: int | str | None = None,
        max_context: int | None = None,
        dtype: str | torch.dtype = "auto",
        dispatch: str = "grouped",
        trainable: str | None = "all",
        lora: LoraConfig | None = None,
        workdir: str | os.PathLike[str] | None = None,
        remote: Iterable[str] = (),
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        plan_only: bool = False,
    ) -> None:
        """With `plan_only` no weights are downloaded, and the model cannot be built."""
        check_choice("dispatch", dispatch, DISPATCHES)
        check_choice("trainable", trainable, (*METHODS, None))
        if max_context is not None:
            check_count("max_context", max_context)
        budget = Budget(
            resident=resident,
            device_memory=parse_size("device_memory", device_memory),
            host_memory=parse_size("host_memory", host_memory),
        )
        self.device = resolve_device(device, may_be_absent=plan_only and budget.device_memory is not None)
        self.trainable = trainable
        self.source = open_source(source, revision, adapter, weights=not plan_only)
        self.checkpoint = self.source.checkpoint
        check_supported(self.checkpoint.config)
        self.dtype = _choose_dtype(dtype, self.source)
        self.lora = _choose_lora(lora, trainable, self.source)
        self._trains_experts = "experts" in self.lora.targets if self.lora and trainable == "lora" else bool(trainable)
        self.skeleton = skeleton_for(self.checkpoint, self.dtype)
        self._stored = open_stored(self.skeleton, self.checkpoint, in_phase=self.device.type == "cpu")
        self.layers, self.quantised = self._stored.layers, self._stored.quantised
        self.adapter: PeftAdapter | None = None
        if self.source.adapter is not None:
            layout = locate_adapter(self.skeleton, self.source.adapter)
            self.adapter = PeftAdapter(layout, self.skeleton, self.layers, self.quantised)
        internals.strip_experts(self.skeleton)
        self._choose_trainable(self.skeleton)
        if trainable == "lora" and not self._trains_experts and not _trainable_specs(self.skeleton):
            raise PagemoeError("this model has no layer of the kinds that LoRA targets; add attention or experts")
        self._servers = Servers(remote or ())
        self.pager = self._new_pager(budget, workdir, dispatch)
        self.planner = self.pager.cache.planner
        self.planner.trunk = self._measure_trunk()
        self.planner.max_context = max_context

    def plan_for_context(self) -> None:
        longest = getattr(self.skeleton.config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT
        context = self.planner.max_context or min(longest, DEFAULT_CONTEXT)
        shorter = [({"max_context": n}, Workload.generating(n, n)) for n in halvings(context, least=256)]
        self.planner.adopt(Workload.generating(context, context), shorter)

    def training_workload(self, tokens: int, state: StateSpecs, step_in_backward: bool) -> Workload:
        self.pager.check_trainable(experts=self._trains_experts or self.trainable is None)
        training = Training(trunk=_trainable_specs(self.skeleton), state=state, step_in_backward=step_in_backward)
        return Workload(tokens=tokens, training=training)

    def build(self, workload: Workload | None = None, alternatives: Alternatives = ()) -> PagedCausalLM:
        """Load the model, planned for `workload`. A plan that cannot fit is refused before anything is read."""
        if workload is None:
            self.plan_for_context()
        else:
            self.planner.adopt(workload, alternatives)
        model, run = self._load_trunk(), self.source.run
        # A save holds weights with the run's own adapter in them. Any other adapter goes on top of the save.
        on_top = run is not None and run.manifest.adapter is None
        if self.adapter is not None and not on_top:
            self.adapter.change_weights(model)
        self._choose_trainable(model)
        self._attach_experts(model)
        self.speed_up(model)
        model.__class__ = paged_class(type(model))
        model.pager, model.name_or_path = self.pager, str(self.checkpoint.folder)
        model.fused_decoding, model.graph_decoding = FusedDecoding(), GraphDecoding()
        self.pager.on_close.append(model.graph_decoding.close)
        model.config.name_or_path = model.name_or_path
        model.generation_config = self.checkpoint.generation_config() or model.generation_config
        model.provenance = Provenance(
            checkpoint=self.checkpoint,
            hub_id=self.source.hub_id,
            dtype=self.dtype,
            lora=self.lora,
            adapter=self.adapter,
            identity=self.source.identity,
            run_folder=run.folder.resolve() if run else None,
            tokenizer_files=run.tokenizer_files() if run else {},
            pristine={
                n: version_of(t) for n, t in (*model.named_parameters(), *model.named_buffers()) if not is_adapter(n)
            },
        )
        model.gradient_checkpointing_enable()
        self.pager.guard.parameters.append(model.parameters)
        self.planner.default_training = lambda: Training(trunk=_trainable_specs(model))
        if run is not None:
            restore_source(run, model)
        if self.adapter is not None and on_top:
            self.adapter.change_weights(model)
            self._mark_trainable(model)
        self._servers.check_weights(self.source)
        return model.eval()

    def speed_up(self, model: PreTrainedModel) -> None:
        """Give the stock modules of the trunk their faster forms."""
        speed_up_linears(model)
        speed_up_delta_nets(model)
        if not self.planner.trunk.score_heads:
            attend_in_blocks(model)

    def check_trunk(self) -> None:
        """Raise what loading the trunk would, without reading it or taking its memory."""
        check_stored(self.checkpoint)

    def _new_pager(self, budget: Budget, workdir: str | os.PathLike[str] | None, dispatch: str) -> ExpertPager:
        cache = ExpertCache(budget, self.device, workdir, self.trainable if self._trains_experts else None)
        pager = ExpertPager(cache, frozen_trunk=bool(self.quantised) and self.trainable in ("all", None))
        wanted = self.lora if self.lora and "experts" in self.lora.targets else None
        for layer in self.layers:
            lora = self.adapter.expert_config(layer, wanted) if self.adapter else wanted
            stock, adapters = self.skeleton.get_submodule(layer.name), None
            maths = internals.maths_of(stock, lora.scale if lora else 0.0, layer.format)
            if lora is not None and self.adapter is not None:
                adapters = self.adapter.expert_pages(layer, maths, lora, cache.workdir)
            elif lora is not None:
                adapters = adapter_pages(layer.index, layer.pages, maths, lora)
            pager.add(layer.index, layer.pages, maths, dispatch, adapters)
        self._servers.attach(pager)
        return pager

    def _measure_trunk(self) -> Trunk:
        trunk = measure_trunk(self.skeleton, self.layers, self.device)
        dense = {matrix: self.skeleton.get_submodule(name).weight for name, matrix in self.quantised.items()}
        return replace(trunk, nbytes=trunk.nbytes + sum(m.nbytes - weight.nbytes for m, weight in dense.items()))

    def _load_trunk(self) -> PreTrainedModel:
        # Weights made in inference mode could never be trained, and have no version counters.
        with torch.inference_mode(False):
            model = load_trunk(self.skeleton, self.checkpoint, self._stored.trunk, self.dtype)
            convert_modules(model, self.quantised)
            return model.to(self.device)

    def _choose_trainable(self, model: PreTrainedModel) -> None:
        if self.adapter is not None:
            self.adapter.add_modules(model)
        if self.lora is not None:
            adapt_trunk(model, self.lora)
        self._mark_trainable(model)

    def _mark_trainable(self, model: PreTrainedModel) -> None:
        routers = (router_beside(model, layer.name) for layer in self.layers)
        routing = {id(parameter) for router in routers if router for parameter in router.parameters()}
        for name, parameter in model.named_parameters():
            adapts = is_adapter(name) and self.checkpoint.trains_adapter(name.rpartition(".")[0])
            chosen = {"all": not is_adapter(name), "experts": id(parameter) in routing, "lora": adapts}
            parameter.requires_grad_(parameter.is_floating_point() and chosen.get(self.trainable or "", False))

    def _attach_experts(self, model: PreTrainedModel) -> None:
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        for layer in self.layers:
            experts = ModelExperts(self.pager, layer.index, model.get_submodule(layer.name), like)
            experts.anchor.requires_grad_(self._trains_experts)
            model.set_submodule(layer.name, experts)
            if router := router_beside(model, layer.name):
                experts.watch_router(router)
        attach_predictors(model)


def _trainable_specs(model: PreTrainedModel) -> tuple[Spec, ...]:
    return tuple(Spec.of(parameter) for parameter in model.parameters() if parameter.requires_grad)


def _choose_dtype(dtype: str | torch.dtype, source: Source) -> torch.dtype:
    if dtype == "auto":
        if source.run is not None and source.run.manifest.dtype:
            return getattr(torch, source.run.manifest.dtype)
        declared = source.checkpoint.config.dtype
        return declared if declared in _FLOATS else usual_type(source.checkpoint.tensors.values()) or torch.float32
    chosen = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if chosen not in _FLOATS:
        raise PagemoeError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return chosen


def _choose_lora(lora: LoraConfig | None, trainable: str | None, source: Source) -> LoraConfig | None:
    if lora is not None:
        check_type("lora", lora, LoraConfig)
    saved = source.run.manifest.lora if source.run else None
    if saved is None and source.adapter is not None and trainable == "lora":  # the adapter goes on training
        given = lora or LoraConfig()
        saved = replace(source.adapter.lora, seed=given.seed, targets=given.targets)
    if saved is not None:
        if lora is not None and (lora.rank, lora.alpha) != (saved.rank, saved.alpha):
            raise PagemoeError(f"this source's adapters have rank {saved.rank} and alpha {saved.alpha:g}; keep those")
        if lora is not None and lora.targets != saved.targets:
            raise PagemoeError(f"this source's adapters target {','.join(saved.targets)}; keep those, or merge them")
        return saved
    if lora is not None and trainable != "lora":
        raise PagemoeError('a LoRA configuration needs trainable="lora"')
    return lora or (LoraConfig() if trainable == "lora" else None)
