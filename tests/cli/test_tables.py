"""psctl table create, list, describe, get, alter and drop."""

import re

import numpy as np
import pytest

import embedps
from embedps import init, optim
from tests.support.cli import psctl_at
from tests.support.servers import Servers

EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63)]


def test_create_gives_the_table_that_python_would(psctl, client):
    client.create_table("plain", 8, 100)
    psctl("table", "create", "plain", "--dim", 8, "--capacity", 100)
    options = "--dim 2x3 --index-num 50 --capacity 20 --seed 7 --key-dtype int32 --admit-after 3 --frozen"
    rules = ["--optimizer", "AdamW(betas=(0.5, 0.6))", "--lr", 0.25, "--initializer", "constant(-2)"]
    psctl("table", "create", "all", *options.split(), *rules, "--export-history", 9)
    same = {"optimizer": optim.AdamW(0.25, (0.5, 0.6)), "initializer": init.Constant(-2), "seed": 7}
    same |= {"index_num": 50, "key_dtype": "int32", "admit_after": 3, "trainable": False, "export_history": 9}
    assert client.table("all").spec == embedps.TableSpec("all", (2, 3), 20, **same)
    assert (
        "dim is 8, not 4" in psctl("table", "create", "plain", "--dim", 4, "--capacity", 100, expect=6).stderr
    )


@pytest.mark.parametrize(
    "rule", [optim.SGD(0.5, 0.9), optim.RowwiseAdagrad(), optim.Adam(eps=1e-3), optim.FTRL(l1=2)], ids=str
)
def test_an_optimizer_reads_back_as_it_is_printed(psctl, client, rule):
    assert str(rule) in psctl("table", "create", "t", "--dim", 1, "--capacity", 9, "--optimizer", rule).stdout
    assert client.table("t").spec.optimizer == rule


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dim 4", "--capacity"),
        ("--dim wide --capacity 9", "--dim"),
        ("--dim 0 --capacity 9", "dim"),
        ("--dim 4 --capacity -9", "capacity"),
        ("--dim 4 --capacity 9 --lr nan", "finite"),
        ("--dim 4 --capacity 9 --optimizer lion", "rowwise_adagrad"),
        ("--dim 4 --capacity 9 --optimizer sgd(beta=1)", "momentum"),
        ("--dim 4 --capacity 9 --optimizer sgd(lr=", "momentum"),
        ("--dim 4 --capacity 9 --optimizer sgd(lr=exit())", "momentum"),
        ("--dim 4 --capacity 9 --optimizer sgd(lr=1)(lr=2)", "momentum"),
        ("--dim 4 --capacity 9 --initializer constant", "value"),
    ],
)
def test_a_mistake_is_named_and_creates_nothing(psctl, client, arguments, message):
    assert message in psctl("table", "create", "t", *arguments.split(), expect=2).stderr
    assert client.tables() == []


@pytest.mark.parametrize("options", ["--optimizer adam", "--optimizer sgd --admit-after 2"])
def test_the_memory_promised_is_close_to_what_a_full_table_takes(psctl, client, options):
    arguments = f"table create t --dim 16 --capacity 140000 --json {options}"
    promised = psctl(*arguments.split()).json["full_bytes"]
    table = client.table("t")
    for start in range(0, 400_000, 20_000):
        table.lookup(np.arange(start, start + 20_000))
        table.lookup(np.arange(start, start + 40_000))
    stats, described = table.stats(), psctl("table", "describe", "t", "--json").json
    assert (described["rows"], described["bytes"], described["hits"]) == (140_000, stats.bytes, stats.hits)
    assert 0.7 < stats.bytes / promised < 1.02


def test_a_table_that_would_outgrow_the_budget_gets_a_warning():
    with Servers(memory_budget=4 << 20) as servers, embedps.connect(servers.address) as client:
        psctl, create = psctl_at(servers.address), ["table", "create", "--dim", 256, "--capacity"]
        assert "--memory-budget" in psctl(*create, 9000, "large").stderr
        assert psctl(*create, 5000, "small").stderr == ""
        client.table("large").lookup(np.arange(5000))
        assert [each["fits"] for each in psctl("table", "list", "--json").json] == [False, False]


def test_get_takes_any_id_and_changes_nothing(psctl, client):
    table, twin = (client.create_table(name, 2, 20) for name in ("t", "twin"))
    for each in (table, twin):
        each.put(EXTREMES, [[0.1, row] for row in range(5)])
    before = table.stats()
    rows = psctl("table", "get", "t", *EXTREMES[::-1], 7, "--json").json
    assert [row["id"] for row in rows] == [*EXTREMES[::-1], 7]
    assert [row["embedding"] for row in rows] == [*table.get(EXTREMES[::-1], insert=False).tolist(), None]
    assert psctl("table", "get", "t", -1, 0, -7).stdout == "-1\t0.1 1.0\n0\t0.1 0.0\n-7\tabsent\n"
    assert table.stats() == before
    for id_ in range(100, 140):
        assert table.lookup([id_]).evicted.tolist() == twin.lookup([id_]).evicted.tolist()
    psctl("table", "get", "t", 1.5, expect=2)
    psctl("table", "get", "other", 1, expect=5)


def test_alter_asks_only_before_it_destroys(psctl, client):
    table = client.create_table("t", 2, 100, optimizer=optim.Adam(eps=0.5))
    table.lookup(np.arange(40))
    altered = psctl("table", "alter", "t", "--lr", 0.25, "--capacity", 200, "--admit-after", 2, "--frozen")
    assert "trainers keep their own rate" in altered.stderr
    spec = client.table("t").spec
    assert (spec.capacity, spec.admit_after, spec.trainable) == (200, 2, False)
    assert spec.optimizer == optim.Adam(0.25, eps=0.5)
    assert "evicts 30 rows" in psctl("table", "alter", "t", "--capacity", 10, answer="n\n", expect=1).stderr
    assert "Adam state" in psctl("table", "alter", "t", "--optimizer", "sgd", expect=2).stderr
    psctl("table", "alter", "t", expect=2)
    assert (client.table("t").spec, len(table)) == (spec, 40)
    assert psctl("table", "alter", "t", "--capacity", 10, "--yes", "--json").json["rows"] == 10


def test_drop_needs_a_yes(psctl, client):
    client.create_table("t", 2, 100).lookup([1, 2, 3])
    assert "3 rows" in psctl("table", "drop", "t", answer="\n", expect=1).stderr
    assert "--yes" in psctl("table", "drop", "t", expect=2).stderr
    assert len(client.table("t")) == 3
    psctl("table", "drop", "t", answer="y\n")
    psctl("table", "drop", "t", "--yes", expect=5)


@pytest.mark.parametrize("name", ["[red]a[bold] :smile:", "{x} %s 用户 " + "n" * 100])
def test_a_name_stays_text(psctl, name):
    outputs = [
        psctl("table", "create", name, "--dim", 1, "--capacity", 9),
        psctl("table", "list"),
        psctl("top", "--count", 1, "--interval", 0.1),
        psctl("checkpoint", "create", name),
        psctl("checkpoint", "list"),
        psctl("table", "drop", name, "--yes"),
    ]
    assert [output.stdout for output in outputs if name not in output.stdout] == []


def test_policies_expiry_and_narrow_rows_show_in_every_view(psctl, client):
    create = "table", "create", "t", "--dim=64", "--capacity=1000", "--eviction=lfu", "--value-dtype=bfloat16"
    made = psctl(*create, "--ttl=1.5h", "--json").json
    assert (made["eviction"], made["ttl"], made["row_bytes"]) == ("lfu", 5400, 128 + 60 + 16 + 8)
    table = client.table("t")
    table.lookup([-4, 5])
    table.lookup([-4])
    table.lookup([5, 6, 7, 8], train=False)

    described = psctl("table", "describe", "t").stdout
    assert re.search(r"(?s)bfloat16.*lfu.*90m.*Read hit ratio\W+25.*Expired\W+0", described)
    assert psctl("table", "hottest", "t").stdout.split() == ["-4", "5"]
    assert psctl("top", "-n1", "--interval=0.1", "--json").json["tables"][0]["expired_per_second"] == 0
    assert "unused for 30s" in psctl("table", "alter", "t", "--ttl=30", expect=2).stderr
    assert "removes all rows" in psctl("table", "alter", "t", "--frozen", expect=2).stderr
    assert "90s" in psctl("table", "alter", "t", "--ttl=soon", expect=2).stderr
    altered = psctl(
        "table", "alter", "t", "--ttl=0", "--eviction=lru", "--export-history=7", "--yes", "--json"
    ).json
    assert (altered["ttl"], altered["eviction"], altered["export_history"], altered["rows"]) == (
        None,
        "lru",
        7,
        2,
    )
