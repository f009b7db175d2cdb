"""Comparing the memory that the process really holds with its budget."""

import time
import warnings

from pagemoe.memory.heap import Heap, resident_bytes
from pagemoe.memory.plan import Plan
from pagemoe.units import MIB, format_size

_SECONDS_APART = 0.1  # between looks at the start of a pass
_MARGIN = 64 * MIB  # given back beyond the excess, since a pool that changes size starts empty


class Watch:
    def __init__(self) -> None:
        self.foreign = 0  # the caller's own data, from before the model
        self._heap = Heap()
        self._excess, self._looked, self._warned = 0, 0.0, False

    def look(self, plan: Plan, trim_above: int, reused: int = 0) -> None:
        """Give back free heap, and note what is still over the budget. This changes no pool."""
        self._heap.trim_above(min(trim_above, plan.host_limit) + self.foreign, reused)
        if resident_bytes() - self.foreign <= plan.host_limit:
            return
        if not self._warned:
            self._heap.trim()
        used = resident_bytes() - self.foreign
        self._excess = max(self._excess, used - plan.host_limit)
        if used - plan.host_limit > plan.spare_bytes and not self._warned:
            self._warned = True
            warnings.warn(
                f"the process holds {format_size(used)}, over its memory budget of {format_size(plan.host_limit)}, "
                f"and slots can give back only {format_size(plan.spare_bytes)}; "
                "use a shorter context, a smaller batch, fewer resident experts or a larger budget",
                stacklevel=2,
            )

    def corrected(self, plan: Plan) -> Plan:
        """`plan`, or one with fewer slots if the budget has been passed. Ask where no page is in use."""
        if time.monotonic() - self._looked > _SECONDS_APART:
            self.look(plan, plan.host_limit)
            self._looked = time.monotonic()
        excess, self._excess = self._excess, 0
        return plan.without(excess + _MARGIN) if excess > 0 and plan.spare_bytes else plan
