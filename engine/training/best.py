"""`--keep-best`: a second run folder, with the step whose held-out loss was the lowest."""

import math
from pathlib import Path

from pagemoe.checkpoint.manifest import MANIFEST_FILE, read_manifest
from pagemoe.pager.interrupts import Deferred
from pagemoe.training.run_writer import RunWriter
from pagemoe.training.trainer import Trainer

BEST_FOLDER = "best"


class BestRun:
    def __init__(self, out: Path, trainer: Trainer, held_out: str, *, resumed: bool) -> None:
        """`held_out` is the data's fingerprint: a loss on other data is no record to beat."""
        self.step: int | None = None
        self.loss = math.inf
        self._trainer, self._held_out = trainer, held_out
        self._writer = RunWriter((out / BEST_FOLDER).resolve(), trainer.parallel)
        self._writer.take_over()
        if (self._writer.folder / MANIFEST_FILE).exists():
            earlier = read_manifest(self._writer.folder)
            if resumed and (notes := earlier.training["notes"]).get("held_out") == held_out:
                self.step, self.loss = earlier.training["steps"], notes["val_loss"]

    def save(self, loss: float) -> int:
        """Replace the folder's save with the present step, and return the bytes written."""
        trainer = self._trainer
        notes = trainer.notes | {"val_loss": loss, "held_out": self._held_out}
        with Deferred():
            written = self._writer.save(trainer.optimizer, {"steps": trainer.steps, "notes": notes})
        self.step, self.loss = trainer.steps, loss
        return written

    def close(self) -> None:
        self._writer.close()
