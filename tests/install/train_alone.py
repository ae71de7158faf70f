"""A trainer that has only embedps-client, and a Ray of its own. `make check-install` runs it.

Its arguments are the cluster's address and the cluster's version of Ray.
"""

import sys

import numpy as np
import ray

import embedps

address, clusters_ray = sys.argv[1:]
assert ray.__version__ != clusters_ray

ids = np.arange(-500, 500) * 2**40
wanted = np.random.default_rng(0).normal(size=(len(ids), 16)).astype(np.float32)
for transport in ("auto", "socket", "grpc"):
    with embedps.connect(address, transport=transport) as client:
        table = client.create_table(transport, 16, 10_000, optimizer=embedps.optim.SGD(0.5))
        for _ in range(30):
            lookup = table.lookup(ids)
            table.push_gradient(lookup, lookup.embeddings - wanted)
        table.export().save("rows.parquet")
    rows = embedps.Rows.load("rows.parquet")
    np.testing.assert_allclose(rows.get(ids), wanted, atol=1e-5)
print(f"Trained beside Ray {ray.__version__} and NumPy {np.__version__}, on a cluster of Ray {clusters_ray}")
