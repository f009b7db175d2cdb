"""Preparing `pagemoe train`: everything that can be refused is refused before anything is written."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from pagemoe.checkpoint.manifest import MANIFEST_FILE, Manifest, read_manifest
from pagemoe.checkpoint.source import lora_in
from pagemoe.data import Dataset, load_dataset
from pagemoe.data.columns import Columns
from pagemoe.data.preview import marked_example
from pagemoe.experts.parallel import ALONE, ParallelContext
from pagemoe.extras import require
from pagemoe.loader.build import ModelLoader
from pagemoe.memory.machine import free_disk, nearest_existing
from pagemoe.memory.needs import Workload
from pagemoe.memory.plan import halvings
from pagemoe.models.paged import PagedModel
from pagemoe.models.restore import END_TOKENS, add_end_tokens
from pagemoe.options import Recipe, check_number
from pagemoe.pager.errors import CorrectedData, PagemoeError, PlanError
from pagemoe.seeds import derive_seed
from pagemoe.training.accumulation import may_interleave
from pagemoe.training.configured import rule_for
from pagemoe.training.cost import DiskCost, count_parameters
from pagemoe.training.evaluation import on_device
from pagemoe.training.run_writer import check_writable
from pagemoe.training.selection import choose_experts
from pagemoe.training.trainer import Trainer
from pagemoe.units import format_size

Phase = Callable[[str], Callable[[int, int], None]]  # names a stage of work, and returns its progress callback

_MAY_CHANGE_ON_RESUME = ("steps", "grad_accum", "offload_activations")
_CHAT_RULES = 2  # the version of the rules that turn chats into tokens. Runs of the first do not record it
_SELECTION_TOKENS = 8192
_SMALLER: tuple[dict[str, Any], ...] = (  # recipes that need less disk, from the least changed
    {"optimizer": "adafactor", "master_weights": False},
    {"optimizer": "adafactor", "master_weights": False, "step_in_backward": True, "grad_accum": 1},
    {"trainable": "lora"},
    {"trainable": "lora", "optimizer": "adafactor", "experts_top": 8},
)


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    source: str | os.PathLike[str]
    data: Sequence[Path]
    val_data: Sequence[Path] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    out: Path
    epochs: float | None = None  # in place of the recipe's steps
    settings: Mapping[str, Any]  # the fields of `Recipe` that the user gave
    model_options: Mapping[str, Any]  # keyword arguments of `build_paged`
    save_every: int | None = None
    keep_best: bool = False
    log_to: Sequence[str] = ()
    resume: bool = False
    parallel: ParallelContext = ALONE


def recipe_for(source: str | os.PathLike[str], settings: Mapping[str, Any], options: Mapping[str, Any]) -> Recipe:
    """A source that has adapters gives their rank, alpha and targets as the defaults. `options` are the model's."""
    for name in ("lora_rank", "lora_alpha", "lora_targets"):
        if name in settings and settings.get("trainable") != "lora":  # or every weight would train
            raise PagemoeError(f"--{name.replace('_', '-')} needs --trainable lora; add that, or leave it out")
    if settings.get("experts_top") and "experts" not in settings.get("lora_targets", "experts"):
        raise PagemoeError("--experts-top chooses experts to train, but --lora-targets leaves them all out")
    continues = settings.get("trainable") == "lora"
    lora = lora_in(source, options.get("revision"), options.get("adapter")) if continues else None
    inherited: dict[str, Any] = {}
    if lora is not None:
        inherited = {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_targets": ",".join(lora.targets)}
    return Recipe(**{**inherited, **settings})


def loader_for(
    source: str | os.PathLike[str], recipe: Recipe, options: Mapping[str, Any], parallel: ParallelContext = ALONE
) -> ModelLoader:
    loader = ModelLoader(source, trainable=recipe.trainable, lora=recipe.lora(), **options)
    parallel.place(loader.pager)
    if recipe.step_in_backward:
        parallel.check_unreplicated(loader.pager)
    for layer in loader.pager.layers.values() if recipe.experts_top else ():
        # Until the data chooses, only the count matters.
        layer.cache.train_only(layer.index, range(layer.count)[: recipe.experts_top])
    return loader


def workload_for(loader: ModelLoader, recipe: Recipe) -> Workload:
    state = rule_for(recipe.train_config()).state
    rows = -(-recipe.micro_batch_size // loader.pager.parallel.data_size)
    workload = loader.training_workload(rows * recipe.seq_len, state, recipe.step_in_backward)
    together = recipe.grad_accum if may_interleave(loader.skeleton, loader.pager.parallel) else 1
    return replace(workload, micro_batches=together, offload=recipe.offload_activations)


def cost_of(loader: ModelLoader, recipe: Recipe) -> DiskCost:
    splits = [] if recipe.step_in_backward else halvings(recipe.micro_batch_size)
    changes: list[dict[str, Any]] = [{"grad_accum": -(-recipe.batch_size // size)} for size in splits]
    lighter = [(change, workload_for(loader, replace(recipe, **change))) for change in changes]
    plan = loader.pager.cache.planner.solve(workload_for(loader, recipe), lighter)
    trained = "adapters" if recipe.trainable == "lora" else "weights"
    return DiskCost.of(plan, trained, recipe.grad_accum, loader.pager.parallel)


class TrainingSetup:
    def __init__(self, request: TrainingRequest, phase: Phase) -> None:
        self.request, self.parallel, self._phase = request, request.parallel, phase
        date = self.parallel.gather(datetime.now().isoformat())[0]  # chat templates may print it
        with self.parallel.together():
            self._prepare(request, date)
        self.parallel.agree({"SOURCE": self.loader.source.fingerprint()})
        self.parallel.agree(
            {
                "view of --out, which must be on a file system that all share": self.saved and [self.saved.save],
                "--data": self.data.fingerprint,
                "held-out data": self.held_out and self.held_out.fingerprint,
                "--dtype": str(self.loader.dtype),
                "--save-every": request.save_every,
                "--keep-best": request.keep_best,
                **{"--" + name.replace("_", "-"): value for name, value in asdict(self.recipe).items()},
            }
        )

    def _prepare(self, request: TrainingRequest, date: str) -> None:
        for dashboard in request.log_to:
            require(dashboard, f"--log-to {dashboard}", dashboard)
        self.saved = _saved_run(request)
        self.notes: dict[str, Any] = dict(self.saved.training["notes"]) if self.saved else {}
        self.notes.setdefault("date", date)
        self.recipe = (
            _resumed_recipe(request.settings, self.notes)
            if self.saved
            else recipe_for(request.source, request.settings, request.model_options)
        )
        if request.keep_best and not (request.val_data or self.recipe.val_split):
            raise PagemoeError("--keep-best needs held-out data; add --val-split 0.05, or --val-data")
        self._options = _model_options(request, self.saved)
        self.loader = loader_for(request.source, self.recipe, self._options, self.parallel)
        self.tokenizer = self.loader.source.tokenizer()
        run = self.loader.source.run
        self._inherited_ends = run.manifest.training["notes"].get(END_TOKENS, []) if run else []
        self.cost = cost_of(self.loader, self.recipe)
        self.data, self.held_out = self._load_data()
        if request.epochs is not None:
            check_number("--epochs", request.epochs, positive=True)
            rows = math.ceil(round(request.epochs * len(self.data), 6))
            self.recipe = replace(self.recipe, steps=max(1, -(-rows // self.recipe.batch_size)))
        self.recipe = _completed(self.recipe, self.loader.skeleton, len(self.data))
        self.steps_left = max(0, (self.recipe.steps or 0) - (self.saved.training["steps"] if self.saved else 0))
        self.saves = -(-self.steps_left // (request.save_every or self.steps_left or 1))
        self._check_disk()

    def start(self) -> Trainer:
        with self.parallel.together():
            model = self.loader.build(workload_for(self.loader, self.recipe))
        self.parallel.adopt(model)
        # An open file keeps its disk space after a later save has removed it.
        self.loader.source = replace(self.loader.source, run=None)
        seed, data_rank = self.recipe.seed, self.parallel.data_rank
        torch.manual_seed(derive_seed(seed, data_rank) if data_rank else seed)
        trainer = Trainer(model, self.recipe.train_config())
        if self.saved:
            trainer.load(self.request.out)
        elif self.recipe.experts_top:
            choose_experts(model, self._sample(model), self.recipe.experts_top)
        trainer.claim(self.request.out)
        trainer.notes = {"position": 0} | self.notes | trainer.notes | {"recipe": asdict(self.recipe)}
        trainer.notes["chat_rules"] = _CHAT_RULES
        if ends := sorted({*self._inherited_ends, *self.data.notes.end_tokens}):
            trainer.notes[END_TOKENS] = ends
            add_end_tokens(model, ends)
        return trainer

    def parameters(self) -> tuple[int, int]:
        """How many train, and how many there are."""
        return count_parameters(self.loader)

    def example(self) -> str:
        return marked_example(self.data, self.tokenizer)

    def run_bytes(self, cost: DiskCost) -> int:
        """The most that the run folder holds at any moment."""
        return cost.run_folder(self.saves + bool(self.saved)) + cost.run_folder(2) * self.request.keep_best

    def _sample(self, model: PagedModel) -> Iterator[dict[str, torch.Tensor]]:
        size, progress = self.recipe.micro_batch_size, self._phase("Choosing experts")
        rows = min(len(self.data), max(size, _SELECTION_TOKENS // self.recipe.seq_len))
        for start in range(0, rows, size):
            yield on_device(self.data.batch(start, min(size, rows - start), self.recipe.seed), model)
            progress(min(rows, start + size), rows)

    def _load_data(self) -> tuple[Dataset, Dataset | None]:
        columns = Columns(self.request.columns)

        def load(paths: Sequence[Path]) -> Dataset:
            return load_dataset(
                paths,
                self.tokenizer,
                seq_len=self.recipe.seq_len,
                workdir=self.loader.pager.cache.workdir(),
                progress=self._phase("Reading data"),
                now=datetime.fromisoformat(self.notes["date"]),
                vocabulary=self.loader.pager.cache.planner.trunk.vocabulary,
                columns=columns,
            )

        if self.request.val_data and self.recipe.val_split:
            raise PagemoeError("give either --val-data or --val-split, not both")
        data = load(self.request.data)
        columns.check_all_found()
        if self.notes.setdefault("data", data.fingerprint) != data.fingerprint:
            if self.saved and "chat_rules" not in self.notes and data.notes.corrections:
                raise self._corrected(self.saved, data)
            raise PagemoeError(
                f"this is not the data that {self.request.out} was trained on; to train on other data, "
                "give that run as SOURCE and choose a new --out"
            )
        if self.recipe.val_split:
            return data.split(self.recipe.val_split)
        return data, load(self.request.val_data) if self.request.val_data else None

    def _corrected(self, saved: Manifest, data: Dataset) -> CorrectedData:
        out, corrections = self.request.out, "; ".join(sorted(data.notes.corrections))
        defaults = asdict(Recipe())
        settings = {name: value for name, value in asdict(self.recipe).items() if value != defaults[name]}
        settings["steps"] = max(1, (self.recipe.steps or 0) - saved.training["steps"])
        settings["warmup_steps"] = min(self.recipe.warmup_steps or 0, settings["steps"] // 20)
        return CorrectedData(
            f"{out} cannot resume: it began before corrections that change this data's tokens ({corrections})",
            str(self.request.source),
            str(out),
            settings | {"out": f"{out}-continued"},
        )

    def _check_disk(self) -> None:
        if not (shortage := self._shortage(self.cost)):
            return
        for changes in () if self.saved else _SMALLER:
            recipe = replace(self.recipe, **changes)
            try:
                loader = loader_for(self.request.source, recipe, self._options, self.parallel)
                fits = not self._shortage(cost_of(loader, recipe))
            except PagemoeError:
                continue
            if fits:
                raise PlanError(shortage, {k: v for k, v in changes.items() if v != getattr(self.recipe, k)})
        raise PagemoeError(f"{shortage}; free some space, or put --out and --workdir on a larger disk")

    def _shortage(self, cost: DiskCost) -> str | None:
        held = sum(record.size for record in self.saved.files.values()) if self.saved else 0
        run = max(0, self.run_bytes(cost) - held)
        needs: dict[int, tuple[Path, int]] = {}
        for folder, size in ((self.loader.pager.cache.workdir(), cost.scratch), (self.request.out, run)):
            disk = nearest_existing(folder).stat().st_dev
            needs[disk] = folder, size + needs.get(disk, (folder, 0))[1]
        for folder, size in needs.values():
            if size > (free := free_disk(folder)):
                return (
                    f"this run needs {format_size(size)} on the disk of {folder}, but only {format_size(free)} is free"
                )
        return None


def _saved_run(request: TrainingRequest) -> Manifest | None:
    """With `resume`, a folder that was never saved to starts from the beginning."""
    if request.parallel.leads:
        check_writable(request.out)
    if not (request.out / MANIFEST_FILE).exists():
        return None
    if not request.resume:
        raise PagemoeError(f"{request.out} already holds a run; add --resume to continue it, or choose another --out")
    manifest = read_manifest(request.out)
    if "recipe" not in manifest.training["notes"]:
        raise PagemoeError(
            f"{request.out} was saved from Python, so continue it with Trainer.load, or use it as SOURCE"
        )
    return manifest


def _resumed_recipe(given: Mapping[str, Any], notes: Mapping[str, Any]) -> Recipe:
    saved = Recipe(**notes["recipe"])
    for name, value in given.items():
        if name not in _MAY_CHANGE_ON_RESUME and value != getattr(saved, name):
            flag = "--" + name.replace("_", "-")
            raise PagemoeError(f"the run began with {flag} {getattr(saved, name)}; resume with that, or leave it out")
    return replace(saved, **given)


def _model_options(request: TrainingRequest, saved: Manifest | None) -> dict[str, Any]:
    options = dict(request.model_options)
    if saved is not None:
        if options.get("dtype", "auto") not in ("auto", saved.dtype):
            raise PagemoeError(f"the run began with --dtype {saved.dtype}; resume with that, or leave it out")
        options["dtype"] = saved.dtype
    return options


def _completed(recipe: Recipe, skeleton: PreTrainedModel, rows: int) -> Recipe:
    steps = recipe.steps or -(-rows // recipe.batch_size)
    defaults: dict[str, Any] = {
        "steps": steps,
        "warmup_steps": min(100, steps // 20),
        "lr": default_learning_rate(recipe, skeleton.get_input_embeddings().embedding_dim),
        "balance_coef": default_balance(getattr(skeleton.config, "router_aux_loss_coef", None) or 0.0),
    }
    return replace(recipe, **{name: value for name, value in defaults.items() if getattr(recipe, name) is None})


def default_balance(declared: float) -> float:
    """transformers applies a config's coefficient only on request, so some, like gpt-oss's 0.9, were never meant."""
    return declared if declared <= 0.02 else 0.001


def default_learning_rate(recipe: Recipe, width: int) -> float:
    """High enough to train a narrow model from scratch, and gentle on a wide pretrained one."""
    if recipe.optimizer == "adafactor":  # relative to each tensor's size, and an adapter's starts at zero
        return 1e-2 if recipe.trainable == "lora" or width <= 256 else 1e-3
    full = min(2e-3, max(1e-5, 2e-3 * (128 / width) ** 2))
    return float(f"{max(full, 3e-4) if recipe.trainable == 'lora' else full:.0e}")
