"""Word vectors as text: a word and its numbers on each line. word2vec's start with sizes, GloVe's do not."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import embedps
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Floats, Ints
from embedps_server.readers.sources import Choices, Contents, checked

SUFFIXES = (".txt", ".vec", ".gz", ".bz2")
_BATCH_NUMBERS = 1 << 18
_MOST_LINE_BYTES = 4 << 20
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class WordSource:
    """A word is hashed as the bytes that the file has, which for UTF-8 gives `hash_ids` of the word."""

    def __init__(self, path: Path, choices: Choices) -> None:
        choices.refuse(
            path, "each of its lines is a word and a row", "id_column", "embedding_column", "row_numbers"
        )
        self._path, self._salt = path, choices.salt or ""
        first, second = (*(line.split() for _, line in itertools.islice(self._lines(), 2)), [], [])[:2]
        sizes = [int(each) for each in first if each.isdigit()] if len(first) == 2 else []
        self._has_sizes = len(sizes) == 2 and (len(second) > 2 or sizes[1] == 1)
        self._width = sizes[1] if self._has_sizes else len(first) - 1
        if self._width < 1:
            raise InvalidArgument(
                f"{path}: expected a word and its numbers on each line, with spaces between"
            )
        rows = sum(1 for _ in self._lines()) - self._has_sizes
        firsts = (line.split()[0] for _, line in self._lines())
        if not self._has_sizes and choices.salt is None and all(map(_NUMBER.fullmatch, firsts)):
            raise InvalidArgument(
                f"{path}: every line starts with a number, which may be a value or an id and no word; "
                "save it as .npy or .npz, or pass --salt, even an empty one, to hash those as words"
            )
        if self._has_sizes and rows != sizes[0]:
            raise InvalidArgument(f"{path}: its first line announces {sizes[0]:,} words, and it has {rows:,}")
        self.contents = Contents(rows, (self._width,), "word", "numbers")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Those that are not blank, with their numbers."""
        try:
            with io.BufferedReader(pa.input_stream(self._path)) as file:
                for number, line in enumerate(iter(lambda: file.readline(_MOST_LINE_BYTES), b""), 1):
                    if len(line) == _MOST_LINE_BYTES or b"\0" in line:
                        raise InvalidArgument(
                            f"{self._path}, line {number:,}: expected UTF-8 text, not binary"
                        )
                    if (line := line.removeprefix(codecs.BOM_UTF8) if number == 1 else line).strip():
                        yield number, line
        except OSError as error:
            raise InvalidArgument(f"cannot read {self._path}: {error}") from error

    def batches(self, spec: embedps.TableSpec) -> Iterator[tuple[Ints, Floats]]:
        return checked(self._path, spec, self._read())

    def _read(self) -> Iterator[tuple[Ints, Any]]:
        lines = itertools.islice(self._lines(), self._has_sizes, None)
        while batch := list(itertools.islice(lines, max(_BATCH_NUMBERS // self._width, 1))):
            words, values = [], np.empty((len(batch), self._width))
            for row, (number, line) in enumerate(batch):
                # Some of GloVe's words have spaces, but none ends in a number.
                word, *numbers = line.rsplit(None, self._width)
                try:
                    if len(numbers) < self._width or (
                        len(pieces := word.split()) > 1 and _NUMBER.fullmatch(pieces[-1])
                    ):
                        raise ValueError(f"got {len(line.split()) - 1}")
                    values[row] = list(map(float, numbers))
                except ValueError as error:
                    raise InvalidArgument(
                        f"{self._path}, line {number:,}: expected a word and {self._width} numbers: "
                        f"{str(error)[:80]}"
                    ) from None
                words.append(word)
            yield embedps.hash_ids(words, self._salt), values
