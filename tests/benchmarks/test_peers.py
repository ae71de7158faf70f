import json
import shutil
from importlib.util import find_spec

import pytest

from benchmarks import peers
from benchmarks.__main__ import main
from benchmarks.harness import report
from benchmarks.harness.bench import Bench, Settings

# Each peer, and whether this machine has what it needs.
INSTALLED = {
    "FBGEMM in the trainer": find_spec("fbgemm_gpu"),
    "nn.Embedding in the trainer": find_spec("torch"),
    "torch RPC, TCP": find_spec("torch"),
    "Redis servers": shutil.which("redis-server") and all(map(find_spec, ["torch", "redis", "hiredis"])),
}


@pytest.mark.slow
def test_embedps_and_its_peers_compute_the_same_rows(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDPS_TFRA_ENV", str(tmp_path / "absent"))
    settings = Settings(scale=0.01, rounds=1, peers=("fbgemm", "embedding", "rpc-tcp", "redis", "tfra"))

    with Bench(settings, lambda: cluster) as bench:
        report.save_json(tmp_path / "figures.json", {}, {"step": list(peers.reference_step(bench))})

    saved = json.loads((tmp_path / "figures.json").read_text())
    figures = {figure["name"]: figure for figure in saved["cases"]["step"]}
    ours = ["embedps, shared memory", "embedps, socket", "embedps, gRPC"]
    for name in ours + [name for name, installed in INSTALLED.items() if installed]:
        assert figures[f"rows of {name}: largest error"]["verdict"] == "met"
    missing = figures["time of TFRA servers / embedps, socket"]
    assert missing["verdict"] == "not run"
    assert "make-tfra-env.sh" in missing["note"]
    assert saved["machine"]["cores"] >= 1


def test_every_suite_loads_and_lists_its_cases(capsys):
    assert main(["--list"]) == 0

    listed = {line.partition(".")[0] for line in capsys.readouterr().out.splitlines()}
    assert listed >= {"peers", "shapes", "features", "memory", "durability"}


def test_an_unknown_case_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["shapes.evict"])

    assert "shapes.eviction" in capsys.readouterr().err
