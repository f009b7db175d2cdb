"""Telling whether ranks have opened the same model, without reading it."""

import zlib

from pagemoe.checkpoint.folder import Checkpoint

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def fingerprint(checkpoint: Checkpoint) -> list[str | int]:
    """Two fine-tunes of one model have the same headers, so some values count too."""
    tensors = [checkpoint.tensors[name] for name in sorted(checkpoint.tensors)]
    samples = (t.file.read(t.offset, min(t.nbytes, _SAMPLE_BYTES)) for t in tensors[:: 1 + len(tensors) // _SAMPLES])
    return [*sorted(file.header_checksum for file in checkpoint.files.values()), zlib.crc32(b"".join(samples))]
