"""The `demo` service: trains the recommender of `psctl demo` on the running cluster.

It leaves the tables `users` and `items` there, to look at with psctl or Grafana.
"""

import os
from pathlib import Path

import numpy as np

import embedps
from embedps_server.demo.ratings import generate_ratings
from embedps_server.demo.training import plan_training, run_training

with embedps.connect(token=Path(os.environ["EMBEDPS_TOKEN_FILE"]).read_text()) as client:
    ratings = generate_ratings(np.random.default_rng(0))
    plan = plan_training(ratings, len(client.status().shards), capacity=None, epochs=5, seed=0)
    print(f"Training on {len(plan.train):,} generated ratings", flush=True)
    report = run_training(client, plan)
print(f"Held-out RMSE {report.rmse:.4f} (predicting the mean: {report.baseline_rmse:.4f})")
print(f"Rows per shard {report.rows_per_shard}, {report.ids_per_second:,} ids per second")
