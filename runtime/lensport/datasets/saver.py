"""Save a scan's findings at regular times, even while no new ones arrive."""

import threading
from typing import Self

from lensport.datasets.reading import Findings
from lensport.datasets.scan_folder import ScanFolder
from lensport.datasets.scan_part import Part

# Parts start small, so that little is lost early on, and grow, so that a long scan leaves few files. With the time that
# a result may wait for an earlier one, none stays unsaved for more than 30 seconds.
FIRST_PART_SECONDS = 0.5
PART_SECONDS = 25


class Saver:
    """Writes findings into a part of the folder, and closes that part when a timer runs out or the scan ends."""

    def __init__(self, folder: ScanFolder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._part: Part | None = None
        self._timer: threading.Timer | None = None
        self._seconds = FIRST_PART_SECONDS
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._save()
        self._raise_failure()

    def add(self, found: Findings) -> None:
        """Add one record's findings. If no part is open, this opens one and starts its timer."""
        with self._lock:
            self._raise_failure()
            if self._part is None:
                self._part = self._folder.new_part()
                self._timer = threading.Timer(self._seconds, self._save)
                self._timer.start()
                self._seconds = min(2 * self._seconds, PART_SECONDS)
            self._part.add(found)

    def _save(self) -> None:
        """Close the open part. An error, such as a full disk's, is kept for the scan's own thread to raise."""
        with self._lock:
            part, self._part = self._part, None
            try:
                if part is not None:
                    part.close()
            except Exception as error:
                self._failure = error

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure
