"""Copying a protobuf message."""

from typing import TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)


def copied(message: M) -> M:
    """For a field that may be unset, on which `copy.deepcopy` crashes protobuf 4.25."""
    other = type(message)()
    other.CopyFrom(message)
    return other
