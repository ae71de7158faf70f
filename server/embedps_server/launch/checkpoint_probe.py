"""Finds out while a cluster starts whether its checkpoints would fail, and not hours into training."""

import threading
import time
from pathlib import Path

from embedps_server.checkpoint.locations import location_of
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.machine.disk import Disk


class CheckpointProbe:
    """Runs beside the caller. A store that never answers keeps its thread, but not the cluster, waiting."""

    def __init__(self, checkpoint_dir: str, data_dir: Path, patience: float = 5.0) -> None:
        self._location = location_of(checkpoint_dir, data_dir, Disk())
        self._deadline = time.monotonic() + patience
        shown = self._location.show("").rstrip("/")
        self._warning: str | None = f"checkpoints may fail: {shown} gave no answer in {patience:g} s"
        self._thread = threading.Thread(target=self._probe, name="embedps-probe", daemon=True)
        self._thread.start()

    def _probe(self) -> None:
        try:
            Manifests(self._location).check_writable()
            self._warning = None
        except Exception as error:
            self._warning = f"checkpoints will fail: {error}"

    def warning(self) -> str | None:
        self._thread.join(self._deadline - time.monotonic())
        return self._warning
