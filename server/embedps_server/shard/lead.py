"""The right to serve a shard's calls."""

from embedps_server.log.frames import Frame


class Lead:
    """That of a shard that has had one replica and no term: it waits for nobody. `TermLead` is the other."""

    is_over = False

    def before_change(self) -> None:
        """It may wait. No lock."""

    def check_enough(self) -> None:
        """Raise Unavailable if no change could be acknowledged now."""

    def appended(self, frame: Frame) -> None:
        """Under the shard's lock."""

    def confirm(self, has_appended: bool, is_change: bool = False, patience: float = 10.0) -> None:
        """Wait until what the caller has seen will outlast a failover, or raise `Unanswered`. No lock."""
