import contextlib

import embedps

TRANSPORTS = ["auto", "socket", "grpc"]


@contextlib.contextmanager
def tidy_client(address, **options):
    """A client of a cluster that tests share. It drops every table when it is done."""
    with embedps.connect(address, **options) as client:
        try:
            yield client
        finally:
            for table in client.tables():
                client.drop_table(table.name)
