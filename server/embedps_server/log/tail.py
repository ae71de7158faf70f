"""Reading a running shard's records back from its journal files."""

from embedps._core.errors import DataLoss
from embedps_server.log.folder import JOURNAL, ShardFolder
from embedps_server.log.frames import VERSION, Frame, open_stream
from embedps_server.log.journal_file import JournalEnd, JournalReader
from embedps_server.log.kinds import CONTINUED


class Tail:
    """Until `close`, no snapshot removes the files that it has yet to read."""

    def __init__(self, folder: ShardFolder, number: int, index: int) -> None:
        """It begins at journal `number`, which follows the record `index`."""
        self._folder, self._number, self.index = folder, number, index
        self._place: JournalEnd | None = None
        folder.readers[self] = number

    def read(self, first: int, last: int, most_bytes: int) -> list[Frame]:
        """From record `first` on, which is not before any that it has read. `last` has been appended."""
        frames: list[Frame] = []
        while self.index < last and most_bytes > 0:
            path = self._folder.file(JOURNAL, self._number)
            # Anew each time: a buffer might hold what the file had before it was written over.
            with open_stream(self._folder.disk, path) as stream:
                reader = JournalReader(stream, str(path), self._number, self._folder.disk)
                if reader.version != VERSION:
                    raise DataLoss(f"{path} has an older format")
                if self._place is not None:
                    reader.go_to(self._place)
                while self.index < last and most_bytes > 0:
                    if (frame := reader.next()) is None:
                        raise reader.torn()
                    if frame.kind == CONTINUED:
                        self._place, self._number = None, self._number + 1
                        self._folder.readers[self] = self._number
                        break
                    self._place, self.index = reader.end, self.index + 1
                    if self.index >= first:
                        frames.append(frame)
                        most_bytes -= frame.size
        return frames

    def close(self) -> None:
        self._folder.readers.pop(self, None)
