"""The peers, and how each is started. Imports none of their libraries."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.worker import ROOT, NotInstalled, Worker
from benchmarks.harness.workload import Workload

# Huge pages spare a large table most of its TLB misses. NumPy asks for them unprompted.
_TORCH = {"THP_MEM_ALLOC_ENABLE": "1"}
# OpenMP's spare threads spin, on cores that the servers need.
_TORCH_WITH_SERVERS = _TORCH | {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 3))}

# TensorFlow's servers listen on every interface, so they get a network that has only loopback.
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass(frozen=True)
class Peer:
    name: str
    start: Callable[..., Worker]
    # Whether it is given row numbers, mapped from ids before the clock starts.
    takes_rows: bool = True


def _fbgemm(bench: Bench, workload: Workload, *args: Any) -> Worker:
    return bench.worker("benchmarks.contenders.fbgemm:Fbgemm", workload, *args, env=_TORCH)


def _embedding(bench: Bench, workload: Workload) -> Worker:
    return bench.worker("benchmarks.contenders.torch_embedding:TorchEmbedding", workload, env=_TORCH)


def _rpc(channel: str) -> Callable[[Bench, Workload], Worker]:
    target = "benchmarks.contenders.torch_rpc:TorchRpc"
    return lambda bench, work: bench.worker(target, work, bench.folder(), channel, env=_TORCH_WITH_SERVERS)


def _redis(bench: Bench, workload: Workload) -> Worker:
    target = "benchmarks.contenders.redis_servers:RedisServers"
    return bench.worker(target, workload, bench.folder(), env=_TORCH_WITH_SERVERS)


def _tfra(bench: Bench, workload: Workload) -> Worker:
    python = Path(os.environ.get("EMBEDPS_TFRA_ENV", ROOT / ".venv-tfra")).absolute() / "bin" / "python"
    if not python.exists():
        raise NotInstalled(f"no {python}; run benchmarks/make-tfra-env.sh")
    probe = subprocess.run([*_ISOLATED, "true"], capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        raise NotInstalled(f"cannot make a network namespace: {probe.stderr.strip()}")
    return bench.worker("benchmarks.contenders.tfra:Tfra", workload, python=[*_ISOLATED, str(python)])


PEERS = {
    "fbgemm": Peer("FBGEMM in the trainer", _fbgemm),
    "embedding": Peer("nn.Embedding in the trainer", _embedding),
    "rpc-local": Peer("torch RPC, same host", _rpc("cma")),
    "rpc-tcp": Peer("torch RPC, TCP", _rpc("basic")),
    "tfra": Peer("TFRA servers", _tfra, takes_rows=False),
    "redis": Peer("Redis servers", _redis, takes_rows=False),
}


def start_peer(bench: Bench, key: str, workload: Workload, *args: Any) -> Worker:
    """A worker that is ready to train. Raises `NotInstalled`, with the reason, if the peer cannot run."""
    if bench.settings.peers is not None and key not in bench.settings.peers:
        raise NotInstalled("left out by --peer")
    worker = PEERS[key].start(bench, workload, *args)
    worker.wait_until_built()
    return worker
