"""The pods that Kubernetes makes from the Helm chart, run as containers and replaced under training."""

import base64
import json
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.kubernetes import Namespace, control_plane, run
from tests.support.pod_containers import PodContainers
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1800)]

TRAINER = Path(__file__).parents[1] / "support" / "tally_trainer.py"
HEAD, NODE_0, NODE_1 = PODS = ("embedps-head-0", "embedps-node-0", "embedps-node-1")
SHARDS_OF = {HEAD: [], NODE_0: [0, 2], NODE_1: [1]}
NODE_MEMORY = 2 << 30


def certificate_for(names, folder):
    """The files of a Secret as cert-manager writes it."""
    request = ("openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-days", "2")
    ca, ca_key = folder / "ca.crt", folder / "ca.key"
    run(*request, "-subj", "/CN=authority", "-out", ca, "-keyout", ca_key)
    run(
        *(*request, "-subj", "/CN=embedps", "-out", folder / "tls.crt", "-keyout", folder / "tls.key"),
        *("-CA", ca, "-CAkey", ca_key, "-addext", "basicConstraints=CA:FALSE"),
        *("-addext", "subjectAltName=" + ",".join(f"DNS:{name}" for name in names)),
    )
    return [folder / name for name in ("ca.crt", "tls.crt", "tls.key")]


class Release:
    def __init__(self, namespace, pods, image, folder):
        self.namespace, self.pods = namespace, pods
        repository, tag = image.split(":")
        self.values = {
            "image": {"repository": repository, "tag": tag},
            "shards": 3,
            "node": {"resources": {"limits": {"memory": f"{NODE_MEMORY >> 30}Gi"}}},
            "tls": {"existingSecret": "pem"},
            "checkpoints": {"existingClaim": "shared"},
            # One that the image does not know.
            "podSecurityContext": {"runAsUser": 23456, "runAsGroup": 34567, "fsGroup": 45678},
        }
        self.notes = namespace.install(self.values)
        files = certificate_for(re.search(r"must name (\S+) and (\S+)", self.notes).groups(), folder)
        namespace.kubectl("create", "secret", "generic", "pem", *(f"--from-file={file}" for file in files))

    def replace(self, names, cause):
        """Wait for what `cause()` sets off: these pods ready again, each at a new address."""
        old_ips = {self.pods.running[name].ip for name in names}
        cause()
        self.wait_ready(lambda: old_ips.isdisjoint(each.ip for each in self.pods.running.values()))

    def wait_ready(self, also=lambda: True):
        pods = self.pods
        wait_until(lambda: pods.sync() and set(pods.running) == set(PODS) and also(), "ready pods", 300)
        assert all(each.passes("livenessProbe") for each in pods.running.values())

    def psctl(self, *arguments):
        return self.pods.running[HEAD].execute("psctl", *arguments)

    def status(self):
        return json.loads(self.psctl("status", "--json"))

    def pids(self):
        """By pod, those of its servers."""
        status = self.status()
        shards = {name: [status["shards"][i]["pid"] for i in indexes] for name, indexes in SHARDS_OF.items()}
        return shards | {HEAD: [status["coordinator"]["pid"]]}


class Trainer(subprocess.Popen):
    """It connects as the chart's notes say."""

    def __init__(self, release):
        address = re.search(r"EMBEDPS_ADDRESS\s+value: (\S+)", release.notes)[1]
        secret, key = re.search(r'secretKeyRef: {name: "(\S+)", key: (\w+)}', release.notes).groups()
        pods = release.pods
        options = [pods.secret_mount(secret, "/tokens"), pods.secret_mount("pem", "/pem")]
        command = pods.client_command(
            [*options, "--env=EMBEDPS_CA_FILE=/pem/ca.crt"],
            *("python", "-c", TRAINER.read_text(), address, f"/tokens/{key}", "1"),
        )
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, line):
        print(line, file=self.stdin, flush=True)
        return self.stdout.readline()

    def step(self):
        assert self.ask("step") == "stepped\n"

    def check_sums(self):
        tally = json.loads(self.ask("pause"))
        assert min(tally) > 0
        assert json.loads(self.ask("rows")) == tally


@pytest.fixture(scope="module")
def release(image, tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as kubeconfig:
        namespace = Namespace(kubeconfig)
        with PodContainers(namespace, image) as pods:
            release = Release(namespace, pods, image, tmp_path_factory.mktemp("pem"))
            release.wait_ready()
            yield release


def test_each_pod_is_replaced_under_training_and_restarts_no_other(release):
    pods = release.pods
    with Trainer(release) as trainer:
        trainer.step()
        pids = release.pids()
        for name, kill in ((NODE_0, True), (HEAD, True), (NODE_1, False), (HEAD, False)):
            release.replace([name], partial(pods.delete, name, kill))
            trainer.step()
            before, pids = pids, release.pids()
            assert pids | {name: None} == before | {name: None}
        assert pods.ended == [(NODE_0, 137), (HEAD, 137), (NODE_1, 0), (HEAD, 0)]

        # The real controller rolls this out as the probes let it. The new user opens the old one's files.
        release.values["podSecurityContext"]["runAsUser"] += 1
        release.replace(PODS, lambda: release.namespace.install(release.values))
        assert sorted(pods.ended[4:]) == [(name, 0) for name in PODS]
        trainer.step()
        trainer.check_sums()


def test_shards_are_on_their_nodes_with_budgets_that_follow_the_memory_limit(release):
    shards = release.status()["shards"]
    for name, indexes in SHARDS_OF.items():
        for index in indexes:
            assert shards[index]["address"].startswith(f"{name}.embedps-pods.")
            assert 0.25 <= shards[index]["memory_budget"] * len(indexes) / NODE_MEMORY <= 0.7


def test_the_scrape_port_answers_for_every_process(release):
    for name, indexes in SHARDS_OF.items():
        page = release.pods.running[name].get("http", "/metrics")
        samples = {family.name: family.samples for family in text_string_to_metric_families(page)}
        up = {sample.labels["process"]: sample.value for sample in samples["embedps_process_up"]}
        assert up == dict.fromkeys([f"shard-{index}" for index in indexes] or ["coordinator"], 1)
        budgets = samples.get("embedps_memory_budget_bytes", [])
        assert sorted(int(sample.labels["shard"]) for sample in budgets) == indexes
        if name == HEAD:
            assert [sample.value for sample in samples["embedps_shards_up"]] == [3]


def test_every_pod_writes_its_part_of_a_checkpoint_to_the_shared_claim(release):
    program = """
import embedps, pathlib
with embedps.connect(token=pathlib.Path("/etc/embedps/tokens/token").read_text()) as client:
    table = client.create_table("saved", 1, 1000, initializer="zeros")
    table.put(range(64), [[1.0]] * 64)
    client.checkpoint("first", tables=["saved"])
    client.drop_table("saved")
    print(client.restore("first").rows)
"""
    running = release.pods.running
    assert running[HEAD].execute("python", "-c", program).strip() == "64"
    listing = ("find", "/var/lib/embedps/checkpoints", "-type", "f")
    (files,) = {frozenset(each.execute(*listing).split()) for each in running.values()}
    assert len(files) > 3


def test_no_log_holds_a_token(release):
    logs = release.psctl("logs", "--json")
    sources = {json.loads(line)["source"] for line in logs.splitlines()}
    assert sources == {"node", "coordinator", "shard-0", "shard-1", "shard-2"}
    for token in release.namespace.all("secrets")["embedps-tokens"]["data"].values():
        assert base64.b64decode(token).decode() not in logs
