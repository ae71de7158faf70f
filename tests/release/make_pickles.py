"""How tests/release/pickles was made, once, by the release's code: python -m tests.release.make_pickles

The folder holds the cluster's data too, since a pickled handle belongs to one cluster.
"""

import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release.checkout import release_environment

PICKLES = Path(__file__).with_name("pickles")


def write(client):
    import numpy as np
    import torch

    import embedps
    from embedps import init, optim, schema
    from embedps.torch import Embedding, EmbeddingBag, EmbeddingCollection, SparseOptimizer

    table = client.create_table("items", 2, 100, optimizer=optim.SGD(1.0), initializer=init.Constant(0.5))
    table.put([1, 2, 3], [[1, 1], [2, 2], [3, 3]])
    rows = table.export()
    table.put([4], [[4, 4]])
    table.erase([3])
    features = client.features({"id": embedps.Feature(table), "tags": embedps.Feature("items", "sum")})
    scored = schema.id_score_list([1, 2, 4], [1.0, 2.0, 0.5], [2, 1])
    lookup = table.lookup([1, 2])
    summed = lookup.gradient(np.ones((2, 2))) + table.lookup([2, 4]).gradient(np.ones((2, 2)))
    assert len(summed) == 3
    errors = [kind("why") for kind in embedps.Error.__subclasses__() if kind.__name__ in embedps.__all__]
    objects = {
        "handles": (client, table, features, embedps.Feature(table, "mean", padding_id=-1)),
        "rows": (rows, table.export(since=rows.cursor), embedps.Rows([7], [[1, 2]], default="ones")),
        "records": (
            schema.Struct(("id", schema.Scalar(np.int64, [4, 1])), ("tags", scored)),
            table.lookup(schema.id_list([1, 2, 4], [2, 1])).record,
            table.schemas,
        ),
        "gradients": (table, summed, embedps.SparseGradient([1, 1], [[1, 0], [0, 1]])),
        "lookups": (table, lookup, features, features.lookup({"id": [4, 1], "tags": scored})),
        "reports": (
            table.spec,
            table.stats(),
            client.status(),
            table.push_gradient([9], [[0, 0]]),
            client.checkpoint("first", metadata={"step": 1}),
            embedps.RestoreResult(["items"], 3, 0, {}),
        ),
        "rules": [
            getattr(optim, name)() for name in ("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW", "FTRL")
        ]
        + [init.Zeros(), init.Ones(), init.Uniform(), init.Normal(), init.TruncatedNormal()],
        "errors": [embedps.Error("why"), *errors, embedps.Unavailable("why", (1,))],
    }
    for name, each in objects.items():
        (PICKLES / f"{name}.pickle").write_bytes(pickle.dumps(each))

    model = torch.nn.ModuleDict(
        {"one": Embedding(table), "bag": EmbeddingBag(table, "sum"), "all": EmbeddingCollection(features)}
    )
    optimizer = SparseOptimizer(model)
    optimizer.param_groups[0]["lr"] = 2.0
    torch.save({"model": model, "optimizer": optimizer}, PICKLES / "model.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, PICKLES / "state.pt")
    (PICKLES / "address.txt").write_text(client.address + "\n")


def main():
    import embedps
    from embedps_server import LocalCluster

    PICKLES.mkdir()
    with (
        tempfile.TemporaryDirectory() as checkpoints,
        LocalCluster(2, PICKLES / "data", checkpoints) as cluster,
        embedps.connect(cluster.address) as client,
    ):
        write(client)
    shutil.rmtree(PICKLES / "data" / "logs")
    for name in ("node.lock", "placement.json"):
        (PICKLES / "data" / name).unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-P", "-c", "from tests.release.make_pickles import main; main()"]
        subprocess.run(command, env=release_environment(Path(cache)), check=True)
