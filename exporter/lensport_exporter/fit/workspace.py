"""The folder in which an export keeps its fit until it has succeeded. Files that it did not make are never touched."""

from contextlib import suppress
from pathlib import Path

from lensport.bundle import layout
from lensport.terminal import note
from lensport_exporter.atomic import Destination
from lensport_exporter.fit.checkpoint import copy_checkpoint, remove_checkpoint
from lensport_exporter.fit.job import FitJob, continues
from lensport_exporter.lenses.transports import CHECKPOINT
from lensport_exporter.model.loaded import LoadedModel

# This file marks a folder that an export made. `lensport fit` removes it, and the folder is then the user's.
MARK = ".made-by-export"


class FitWorkspace:
    """The fit's folder, which is `OUT.fit`, or a hidden folder if the user already has something of that name."""

    def __init__(self, destination: Destination) -> None:
        self._usual = destination.work("fit", hidden=False)
        taken = self._usual.exists() and not (self._usual / MARK).exists()
        self.folder: Path = destination.work("fit") if taken else self._usual

    def begin(self, loaded: LoadedModel, job: FitJob) -> None:
        """Make the folder. If the user's own `OUT.fit` holds the same fit, start from a copy of it."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / MARK).touch()
        if not (self.folder / CHECKPOINT).exists() and continues(loaded, job, self._usual):
            note(f"Starting from a copy of the fit in {self._usual}")
            copy_checkpoint(self._usual, self.folder)

    def remove(self) -> None:
        """Delete the fit's files, and the folder too if nothing else is in it."""
        if (self.folder / MARK).exists():
            remove_checkpoint(self.folder)
            for name in (layout.TRANSPORTS, layout.FIT_REPORT, layout.FIT_PROMPTS, MARK):
                (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()
