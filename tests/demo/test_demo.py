import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from embedps import InvalidArgument
from embedps_server.demo.ratings import generate_ratings
from embedps_server.demo.training import plan_training, run_training
from embedps_server.readers.ratings import read_ratings
from tests.support.cli import psctl_at

PSCTL = Path(sys.executable).with_name("psctl")


def psctl_demo(*arguments):
    return subprocess.run([PSCTL, "demo", *arguments], capture_output=True, text=True, timeout=200)


def test_the_command_trains_on_generated_ratings():
    choices = "--wire-dtype=bfloat16", "--value-dtype=float16", "--eviction=lfu"
    done = psctl_demo("--json", "--epochs", "5", "--shards", "3", *choices)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["rmse"] < 0.8 * report["baseline_rmse"]
    assert (report["epochs"], report["evictions"], len(report["rows_per_shard"])) == (5, 0, 3)


def test_a_bad_file_is_one_message(tmp_path):
    path = tmp_path / "[red]ratings.csv"
    path.write_text("user,item,rating\n1,2,good\n")
    done = psctl_demo("--ratings", path)
    assert done.returncode != 0
    assert done.stderr == f"error: {path}: line 2: expected a rating such as 3.5, got 'good'\n"


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("", "column 1 as the user, column 2 as the item, column 3 as the rating"),
        (
            "stars,uid,film\n",
            "column 2 ('uid') as the user, column 3 ('film') as the item, column 1 ('stars') as",
        ),
    ],
)
def test_it_says_which_columns_it_took_before_it_starts_a_cluster(header, columns, tmp_path):
    (path := tmp_path / "ratings.csv").write_text(header + "1,2,3\n" * 10)
    assert columns in psctl_at("")("demo", "--ratings", path, "--json", "--capacity", 1, expect=2).stderr


def test_a_small_capacity_evicts_and_still_trains(client):
    ratings = generate_ratings(np.random.default_rng(0), count=1000)
    report = run_training(client, plan_training(ratings, shards=2, capacity=41, epochs=1, seed=0))
    assert sorted(report.rows_per_shard) in ([40, 42], [41, 41])
    assert report.evictions > 1000
    assert report.rmse < 1.05 * report.baseline_rmse


def test_a_capacity_below_one_row_per_shard_is_refused():
    ratings = generate_ratings(np.random.default_rng(0), count=10)
    with pytest.raises(InvalidArgument, match="--capacity"):
        plan_training(ratings, shards=2, capacity=1, epochs=None, seed=0)


@pytest.mark.parametrize("client", ["auto"], indirect=True)
@pytest.mark.slow
def test_movielens(client, test_data):
    ratings, _ = read_ratings(test_data / "ml-latest-small" / "ratings.csv")
    plan = plan_training(ratings, shards=2, capacity=None, epochs=None, seed=0)
    report = run_training(client, plan)
    assert (report.train_ratings, report.held_out_ratings) == (90_753, 10_083)
    assert sum(report.rows_per_shard) == len(set(plan.train.users)) + len(set(plan.train.items))
    assert report.rmse <= 0.86 < 1 < report.baseline_rmse


@pytest.mark.parametrize("client", ["auto"], indirect=True)
@pytest.mark.slow
def test_lfu_closes_half_of_lrus_gap_and_bfloat16_costs_nothing(client, test_data):
    ratings, _ = read_ratings(test_data / "ml-latest-small" / "ratings.csv")

    def rmse(capacity, **options):
        for table in client.tables():
            client.drop_table(table.name)
        return run_training(client, plan_training(ratings, 2, capacity, None, 0), **options).rmse

    best, quarter = rmse(None), len(np.unique(ratings.items)) // 4
    assert rmse(quarter, eviction="lfu") - best <= (rmse(quarter) - best) / 2
    assert rmse(None, value_dtype="bfloat16") == pytest.approx(best, abs=0.003)
