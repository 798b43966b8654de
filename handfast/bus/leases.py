"""The table of the deliveries that a process holds. It is shared memory, which the process's keeper reads.

Writing a row takes no system call, so the keeper knows of a delivery before any handler can take the GIL.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import threading

_ROW = 512
"""This is longer than a service's id and the longest subject that a delivery is acknowledged on."""
_FIRST_ROWS = 256


class LeaseTable:
    def __init__(self) -> None:
        # On Linux this needs no writable folder.
        self._file = open(os.memfd_create("leases"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self._free: list[int] = []
        self._size, self._growing = 0, threading.Lock()
        self._grow()

    def add(self, text: bytes) -> int:
        """Return the place of a new row. Its text must end with a line break."""
        try:
            place = self._free.pop()
        except IndexError:
            self._grow()
            return self.add(text)
        self._memory[place : place + len(text)] = text
        return place

    def remove(self, place: int) -> None:
        self._memory[place] = 0
        self._free.append(place)

    def _grow(self) -> None:
        with self._growing:
            before, self._size = self._size, max(2 * self._size, _FIRST_ROWS * _ROW)
            os.ftruncate(self.descriptor, self._size)
            self._memory = mmap.mmap(self.descriptor, self._size)
            self._free += reversed(range(before, self._size, _ROW))


def read_rows(descriptor: int) -> set[bytes]:
    """Return the rows that are in use. One that is being written may be torn, so trust only one read twice."""
    table = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    return {table[place : place + _ROW].partition(b"\n")[0] for place in range(0, len(table), _ROW) if table[place]}
