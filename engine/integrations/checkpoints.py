"""A trainer's checkpoints and saved models, as run folders that hold its own small files too."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from pagemoe.checkpoint.folder import ADAPTER_CONFIG, TOKENIZER_FILES, holds_weights, small_files
from pagemoe.checkpoint.manifest import MANIFEST_FILE, MARKER_FILE, read_manifest
from pagemoe.checkpoint.run import Run
from pagemoe.integrations.reference import Reference
from pagemoe.models.paged import PagedModel
from pagemoe.models.restore import END_TOKENS, restore_module
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import sync_folder
from pagemoe.training.optimizer import PagedOptimizer
from pagemoe.training.resume import resume, view_for
from pagemoe.training.run_writer import NO_STATE, RunWriter

_NOTES = "paged_trainer"  # among a run's notes


def save(
    folder: Path,
    optimizer: PagedOptimizer,
    *,
    tokenizer: Any,
    steps: int,
    notes: dict[str, Any],
    resumable: bool,
    reference: Reference | None,
    follow: bool,
) -> None:
    """It replaces an earlier save of a trainer's, as transformers does, but no other model."""
    if optimizer.diverged:
        raise PagemoeError("this trainer stopped in the middle of a step or a load, so its state must not be saved")
    others_run = (folder / MANIFEST_FILE).exists() and _NOTES not in read_manifest(folder).training["notes"]
    if others_run or holds_weights(folder) or (folder / ADAPTER_CONFIG).exists():
        raise PagemoeError(f"{folder} holds another model; save to another folder")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER_FILE).touch()
    all_notes: dict[str, Any] = {_NOTES: notes}
    if (model := optimizer.view.built) is not None:
        ends = model.generation_config.eos_token_id  # a trainer adds those that its chat template ends a turn with
        all_notes[END_TOKENS] = [ends] if isinstance(ends, int) else list(ends or ())
        if tokenizer is not None:
            model.provenance.tokenizer_files = _files_of(tokenizer)
    with contextlib.closing(RunWriter(folder.resolve(), optimizer.parallel)) as writer:
        writer.take_over(follow=follow)
        trunk = reference.trunk if reference is not None and resumable else None
        writer.save(optimizer, {"steps": steps, "notes": all_notes}, state=resumable, reference=trunk)


def load(folder: Path, optimizer: PagedOptimizer, reference: Reference | None, precomputed: str | None) -> None:
    """`precomputed` names the weights that the reference's log-probabilities have been computed from, if they have."""
    run = Run(folder)
    if not _is_whole(folder) or _NOTES not in run.manifest.training["notes"]:
        raise PagemoeError(f"{folder} is not a trainer's whole checkpoint; to start from it, give it to build_paged")
    if run.manifest.training["optimizer"] == NO_STATE:
        raise PagemoeError(f"{folder} was saved without the optimiser; to start from it, give it to build_paged")
    if notes_in(folder)["precomputed"] != precomputed:
        raise PagemoeError(
            f"{folder} was trained against another reference; keep precompute_ref_log_probs as it was, "
            "and with it build the model from the weights that training began with"
        )
    view = view_for(run, optimizer)
    if reference is not None:
        reference.restore(run)
    resume(run, view, optimizer)


def load_weights(folder: Path, optimizer: PagedOptimizer) -> None:
    run, pagers = Run(folder), dict(enumerate(optimizer.pagers))
    restore_module(run, optimizer.view, run.files("trunk")[0][1], pagers, lambda: None)


def notes_in(folder: Path) -> dict[str, Any]:
    return read_manifest(folder).training["notes"][_NOTES]


def last_whole(output: Path) -> Path:
    """A job that was killed while it saved leaves a newer checkpoint that is not."""
    whole = [folder for folder in map(Path, sort_checkpoints(str(output))) if _is_whole(folder)]
    if not whole:
        raise PagemoeError(f"{output} holds no whole checkpoint to resume from")
    return whole[-1]


def sync_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    sync_folder(folder)


def check_vocabulary(model: PagedModel) -> None:
    source, now = (config.get_text_config().vocab_size for config in (model.provenance.checkpoint.config, model.config))
    if source != now:
        raise PagemoeError(
            f"the embeddings were resized from {source} to {now} tokens, which a run cannot hold; "
            "write the model out with save_pretrained, and train that"
        )


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / TRAINER_STATE_NAME).read_bytes()))
    except (OSError, ValueError):
        return False


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in small_files(Path(folder), TOKENIZER_FILES)}
