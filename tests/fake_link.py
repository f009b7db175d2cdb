"""A link to a GPU that is only a thread, on which events fire in order."""

import threading
from concurrent.futures import ThreadPoolExecutor


class FakeCopyEngine:
    def __init__(self):
        super().__init__()
        self.pinned, self._stream = {}, ThreadPoolExecutor(1)

    def pin(self, memory):
        self.pinned[memory.data_ptr()] = memory.nbytes

    def unpin(self, memory):
        del self.pinned[memory.data_ptr()]

    def mark(self):
        return self._stream.submit(lambda: None)

    def copy(self, target, source, after):
        assert threading.current_thread() is not threading.main_thread()
        assert self._pins_over(target) + self._pins_over(source) == 1
        after.result()
        self._dawdle()
        target.copy_(source)

    def _pins_over(self, tensor):
        return sum(0 <= tensor.data_ptr() - start < size for start, size in list(self.pinned.items()))

    def _dawdle(self):
        """A subclass may make copies slow."""
