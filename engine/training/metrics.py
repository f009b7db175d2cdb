"""Where a run's metrics go: its own log, and any dashboards."""

import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pagemoe.checkpoint.manifest import METRICS_FILE
from pagemoe.pager.errors import PagemoeError

Record = dict[str, Any]  # `step`, and numbers or None
TENSORBOARD_FOLDER = "tensorboard"


class Metrics:
    def __init__(self, folder: Path, saved_step: int | None, dashboards: Sequence[str], notes: dict[str, Any]) -> None:
        """Steps after `saved_step` are about to be taken again. `notes` are saved with the run."""
        self._path, self._stack = folder / METRICS_FILE, ExitStack()
        last = -1 if saved_step is None else saved_step
        _drop_after(self._path, last)
        self._senders: list[Callable[[Mapping[str, float], int], None]] = []
        if "tensorboard" in dashboards:
            self._open_tensorboard(folder, last)
        if "wandb" in dashboards:
            self._open_wandb(folder, notes)

    def add(self, record: Record) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        values = {name: float(value) for name, value in record.items() if name != "step" and value is not None}
        for send in self._senders:
            send(values, record["step"])

    def close(self) -> None:
        self._stack.close()

    def _open_tensorboard(self, folder: Path, last: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        writer = self._stack.enter_context(SummaryWriter(str(folder / TENSORBOARD_FOLDER), purge_step=last + 1))

        def send(values: Mapping[str, float], step: int) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        self._senders.append(send)

    def _open_wandb(self, folder: Path, notes: dict[str, Any]) -> None:
        import wandb

        try:
            run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "pagemoe"),
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                id=notes.setdefault("wandb_id", uuid.uuid4().hex),
                resume="allow",
                dir=str(folder),
                config=notes["recipe"],
            )
        except wandb.Error as error:
            self.close()
            raise PagemoeError(f"cannot log to wandb: {error}; run `wandb login`, or set WANDB_MODE=offline") from None
        self._stack.callback(run.finish)
        # wandb's own step may never go back, as ours does after a crash.
        run.define_metric("*", step_metric="step")
        self._senders.append(lambda values, step: run.log({"step": step, **values}))


def _drop_after(path: Path, step: int) -> None:
    """A crash may also have left half a line."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        end = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            end += len(line)
        file.truncate(end)
