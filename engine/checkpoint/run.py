"""A run folder's last save, opened for reading."""

from pathlib import Path

from pagemoe.checkpoint.folder import TOKENIZER_FILES, small_files
from pagemoe.checkpoint.manifest import MODEL_KINDS, OWN_TOKENIZER, PAGES_FOLDER, FileRecord, read_manifest
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.reader import StoredTensor, TensorFile


class Run:
    """The model's files are opened at once, so a trainer that saves meanwhile cannot take them away."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        while True:
            self.manifest = read_manifest(folder)
            try:
                files = self.manifest.files.items()
                self._open = {name: open_saved(folder, name, r) for name, r in files if r.kind in MODEL_KINDS}
                return
            except PagemoeError:
                if read_manifest(folder).save == self.manifest.save:
                    raise

    def tokenizer_files(self) -> dict[str, bytes]:
        """None, unless it was trained with another tokenizer than its source's."""
        own = small_files(self.folder, TOKENIZER_FILES) if self.manifest.training.get(OWN_TOKENIZER) else []
        return {path.name: path.read_bytes() for path in own}

    def files(self, kind: str) -> list[tuple[FileRecord, dict[str, StoredTensor]]]:
        return [
            (record, self._open[name] if name in self._open else open_saved(self.folder, name, record))
            for name, record in self.manifest.files.items()
            if record.kind == kind
        ]


def open_saved(folder: Path, name: str, record: FileRecord) -> dict[str, StoredTensor]:
    """A saved file's tensors. Each checks its own checksum when it is first read."""
    path = folder / PAGES_FOLDER / Path(name).name
    file = TensorFile(path)
    if (file.file.size, file.header_checksum) != (record.size, record.checksum):
        raise PagemoeError(f"{path} is damaged: its header is not the one that was saved")
    return file.tensors
