"""Stands in for Docker's published ports. Arguments: LISTEN_IP:LISTEN_PORT:TARGET_PORT:TARGET_IP."""

import asyncio
import contextlib
import functools
import sys


async def pump(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def forward(ip, port, reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        target_reader, target_writer = await asyncio.open_connection(ip, port)
        await asyncio.gather(pump(reader, target_writer), pump(target_reader, writer))


async def main():
    for route in sys.argv[1:]:
        listen_ip, listen_port, port, ip = route.split(":")
        await asyncio.start_server(functools.partial(forward, ip, port), listen_ip, listen_port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
