"""A model in plain torch, to be trained as it is and once converted."""

import torch
from torch import nn

import embedps.torch as et
from tests.support.torch_twins import OPTIMIZERS, assert_close

ROWS, DIM, FIELDS = 30, 4, 3
TABLE_OPTIMIZER, adagrad = OPTIMIZERS["adagrad"]
# Below every norm that these batches give.
MAX_NORM = 0.05


class Ranker(nn.Module):
    """A DeepFM with a history. It has padding whose row is not zero, and a tied weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fields = nn.ModuleList(nn.Embedding(ROWS, DIM, padding_idx=i or None) for i in range(FIELDS))
        self.biases = nn.ModuleList(nn.Embedding(ROWS, 1) for _ in range(FIELDS))
        self.history = nn.EmbeddingBag(ROWS, DIM, padding_idx=0)
        self.history.weight = self.fields[0].weight
        nn.init.normal_(self.fields[1].weight)
        self.layers = nn.Sequential(nn.Linear((FIELDS + 1) * DIM, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, ids, history):
        linear = sum(bias(ids[:, i]).squeeze(1) for i, bias in enumerate(self.biases))
        rows = torch.stack(
            [*(field(ids[:, i]) for i, field in enumerate(self.fields)), self.history(history)], 1
        )
        pairs = (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1) / 20
        return linear + pairs + self.layers(rows.flatten(1)).squeeze(1)


def batches(count, size=8):
    """Ids, history and labels."""
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(ROWS, (count, size, FIELDS + 2), generator=random)
    return list(
        zip(ids[..., :FIELDS], ids[..., FIELDS:], torch.randn(count, size, generator=random), strict=True)
    )


def loss_of(model, batch):
    return (model(*batch[:2]).float() - batch[2]).square().mean()


def converted(model, client, **options):
    return et.convert(model, client, **{"optimizer": TABLE_OPTIMIZER} | options)


def optimizer_of(model):
    """For a plain model or a converted one."""
    dense = adagrad(model.parameters())
    has_tables = any(isinstance(each, et.Embedding | et.EmbeddingBag) for each in model.modules())
    return et.CombinedOptimizer(dense, et.SparseOptimizer(model)) if has_tables else dense


def weights_of(model):
    """As the plain model's state dict has them."""
    weights = {}
    for path, module in model.named_modules():
        if not path.endswith("tied"):
            own = dict(module.named_parameters(recurse=False))
            if own.pop("anchor", None) is not None:
                own["weight"] = et.read_weight(module.table, module.num_embeddings)
            weights |= {f"{path}.{name}": each.detach().float().clone() for name, each in own.items()}
    return weights


def assert_same_weights(ours, theirs, tolerance=1e-5):
    assert_close(weights_of(ours), weights_of(theirs), tolerance)


def calls_for_rows(client):
    return [
        [shard.methods[name].calls if name in shard.methods else 0 for name in ("Lookup", "Push")]
        for shard in client.status().shards
    ]
