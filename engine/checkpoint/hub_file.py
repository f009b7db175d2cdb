"""A file on the hub, of which only the start is read, and what the hub's errors mean."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pagemoe.pager.buffers import Bytes
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile

_TIMEOUT_SECONDS = 30


class HubFile(DataFile):
    """Enough of a `DataFile` to parse a header. Each `read` is a request for that range."""

    def __init__(self, repository: str, commit: str, name: str) -> None:
        from huggingface_hub import hf_hub_url

        self.path, self._url, self._size = Path(repository, name), hf_hub_url(repository, name, revision=commit), 0
        self._start = self._request(0, 8)

    @property
    def size(self) -> int:
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        return self._start[offset : offset + size] if offset + size <= 8 else self._request(offset, size)

    def read_into(self, target: Bytes, offset: int) -> None:
        raise PagemoeError(f"{self.path} has not been downloaded")

    def _request(self, offset: int, size: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
            if response.status_code == 404:
                raise PagemoeError(f"{self.path} is missing; pagemoe reads weights from safetensors files only")
            hf_raise_for_status(response)
            ranged = response.headers.get("Content-Range")  # a mirror may ignore the range, and send everything
            self._size = int(ranged.rpartition("/")[2] if ranged else response.headers["Content-Length"])
            skip, data = 0 if ranged else offset, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + size:
                    break
            return bytes(data[skip : skip + size])


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    """The hub's client raises its HTTP library's errors as well as its own."""
    from huggingface_hub import errors

    try:
        yield
    except PagemoeError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            reason = "it is gated; accept its terms on its page, then log in with `hf auth login` or set HF_TOKEN"
        elif isinstance(cause, errors.RevisionNotFoundError):
            reason = "it has no such revision"
        elif isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
            reason = "check the name, and if it is private, log in with `hf auth login` or set HF_TOKEN"
        else:
            reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise PagemoeError(
            f"{repository} is not a local folder, and cannot be fetched from the hub: {reason}"
        ) from error
