"""Which LoRA adapter is in which of the device's slots."""

from collections import Counter

from hpu_mm.request import Adapter
from hpu_mm.step import NO_ADAPTER


class AdapterSlots:
    """An adapter stays while a running sequence uses it. Idle ones are evicted by LRU."""

    def __init__(self, size: int) -> None:
        self._keys = dict.fromkeys(range(1, 1 + size), b"")  # by slot
        self._slots: dict[bytes, int] = {}
        self._users: Counter[int] = Counter()
        self._idle = dict.fromkeys(self._keys)
        self._loads: dict[int, Adapter] = {}

    @property
    def loaded_keys(self) -> list[bytes]:
        return list(self._slots)

    def can_hold(self, adapter: Adapter | None) -> bool:
        return adapter is None or adapter.key in self._slots or bool(self._idle)

    def hold(self, adapter: Adapter | None) -> int:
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
        if slot != NO_ADAPTER:
            self._users[slot] -= 1
            if not self._users[slot]:
                self._idle[slot] = None

    def take_loads(self) -> list[tuple[int, Adapter]]:
        """Those that the device does not have yet."""
        loads = list(self._loads.items())
        self._loads.clear()
        return loads
