"""When glibc's allocator hands freed memory back to the system. With any other allocator these do nothing."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


def keep_freed_memory() -> None:
    """For a loop that frees and takes the same large tensors again, and would pay a page fault for each page."""
    _call("mallopt", _M_MMAP_THRESHOLD, 2**25)
    _call("mallopt", _M_TRIM_THRESHOLD, 2**29)


def share_arenas() -> None:
    """Each thread would get an arena of its own, which keeps the most that the thread ever used."""
    _call("mallopt", _M_ARENA_MAX, 2)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), name):
        getattr(libc, name)(*arguments)
