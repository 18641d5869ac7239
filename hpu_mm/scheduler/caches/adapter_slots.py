"""This module tracks which LoRA adapter is loaded in each of the device's `max_loras` slots."""

from collections import Counter

from hpu_mm.request import Adapter
from hpu_mm.step import NO_ADAPTER


class AdapterSlots:
    """`AdapterSlots` is an LRU cache of LoRA adapters in the device's slots, which are numbered from 1.

    An adapter stays in its slot while a running sequence uses it. Only idle adapters are evicted.
    """

    def __init__(self, size: int) -> None:
        self._keys = dict.fromkeys(range(1, 1 + size), b"")  # This maps each slot to its adapter's key.
        self._slots: dict[bytes, int] = {}
        self._users: Counter[int] = Counter()  # This counts the running sequences that use each slot.
        self._idle = dict.fromkeys(self._keys)  # These are the unused slots, least recently used first.
        self._loads: dict[int, Adapter] = {}

    @property
    def loaded_keys(self) -> list[bytes]:
        return list(self._slots)

    def can_hold(self, adapter: Adapter | None) -> bool:
        """Returns whether the adapter is loaded or a slot is idle. The base model (None) needs no slot."""
        return adapter is None or adapter.key in self._slots or bool(self._idle)

    def hold(self, adapter: Adapter | None) -> int:
        """Reserves a slot for the adapter until `release`, and returns the slot.

        An adapter that is not loaded evicts the least recently used idle one, and is queued for `take_loads`.
        """
        if adapter is None:
            return NO_ADAPTER
        if (slot := self._slots.get(adapter.key)) is None:
            slot = next(iter(self._idle))
            self._slots.pop(self._keys[slot], None)
            self._slots[adapter.key] = slot
            self._keys[slot] = adapter.key
            self._loads[slot] = adapter
        self._idle.pop(slot, None)
        self._users[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        """Drops one sequence's use of the slot. The adapter stays loaded until another one needs the slot."""
        if slot != NO_ADAPTER:
            self._users[slot] -= 1
            if not self._users[slot]:
                self._idle[slot] = None

    def take_loads(self) -> list[tuple[int, Adapter]]:
        """Returns the (slot, adapter) pairs that the device must still load, and clears that list."""
        loads = list(self._loads.items())
        self._loads.clear()
        return loads
