"""A cluster's start, as a new Python process sees it."""

import time


class FirstStart:
    def measure(self) -> tuple[float, float]:
        """Seconds until the cluster is ready, and until a first step is done. Imports count."""
        start = time.perf_counter()
        import numpy as np

        import embedps
        from embedps_server import LocalCluster

        with LocalCluster(shards=2) as cluster:
            ready = time.perf_counter()
            with embedps.connect(cluster.address) as client:
                table = client.create_table("first", dim=32, capacity=1000)
                lookup = table.lookup(np.arange(100))
                table.push_gradient(lookup, np.ones_like(lookup.embeddings))
                return ready - start, time.perf_counter() - start
