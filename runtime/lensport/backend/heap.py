"""Control when glibc's allocator returns freed memory to the system. With any other allocator, nothing happens."""

import ctypes
import sys

# These are the parameter numbers in glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def return_freed_memory() -> None:
    """Return to the system all the freed memory that the allocator is holding."""
    _call("malloc_trim", 0)


def keep_freed_memory() -> None:
    """Make the allocator keep blocks of up to 32 MiB when they are freed, up to 512 MiB at the top of the heap.

    A loop that frees and allocates the same large tensors would otherwise pay a page fault for each of their pages.
    """
    _call("mallopt", _M_MMAP_THRESHOLD, 2**25)
    _call("mallopt", _M_TRIM_THRESHOLD, 2**29)


def share_arenas() -> None:
    """Make all threads share two arenas. By default each gets its own, which keeps the most that it ever used."""
    _call("mallopt", _M_ARENA_MAX, 2)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), name):
        getattr(libc, name)(*arguments)
