"""The arguments of `connect`, checked."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    address: str
    token: str | None = field(repr=False)
    ca_file: str | None
    timeout: float
    transport: str
    wire_dtype: str
    read_only: bool = False
