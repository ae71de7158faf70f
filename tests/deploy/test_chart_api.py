"""The Helm chart on a real kube-apiserver, whose real StatefulSet controller makes the pods."""

import base64
import json

import pytest
import yaml

from tests.support.kubernetes import CHART, Namespace, Refused, control_plane, selects
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PLACEMENT = {
    "resources": {"requests": {"cpu": 2}, "limits": {"cpu": 4, "memory": "64Gi"}},
    "nodeSelector": {"pool": "ps"},
    "tolerations": [{"key": "pool", "operator": "Exists"}],
}
EVERYTHING = {
    "image": {"repository": "host:5000/ps", "tag": "7", "pullPolicy": "Always", "pullSecrets": ["pull"]},
    "nodes": 3,
    "durability": "fsync",
    "head": PLACEMENT,
    "node": {**PLACEMENT, "antiAffinity": "required"},
    "tokens": {"existingSecret": "ours"},
    "tls": {"existingSecret": "pem"},
    "checkpoints": {"uri": "s3://bucket/a?region=eu-west-1", "credentialsSecret": "aws"},
    "metrics": {"annotations": True, "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}},
    "podSecurityContext": {"runAsUser": 1000680000, "runAsGroup": 0, "fsGroup": 1000680000},
    "serviceAccountName": "default",
    "priorityClassName": "system-cluster-critical",
    "podLabels": {"team": "7", "app.kubernetes.io/name": "must not replace the selector's"},
    "podAnnotations": {"team": "7"},
    "clusterDomain": "k8s.example",
    "ipv6": True,
}
ASSIGNED_IDS = {
    "podSecurityContext": dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup")),
    "checkpoints": {"existingClaim": "nfs"},
    "disruptionBudget": False,
}
REPLICATED = yaml.safe_load(CHART.with_name("values.replicated.yaml").read_text())
# It stands in for the Prometheus Operator's, and checks no field.
POD_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as kubeconfig:
        anywhere = Namespace(kubeconfig)
        anywhere.apply(yaml.safe_load(POD_MONITORS))
        anywhere.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield kubeconfig


@pytest.fixture
def namespace(kubeconfig):
    return Namespace(kubeconfig)


def tokens_in(namespace):
    stored = namespace.all("secrets")["embedps-tokens"]["data"]
    return {key: base64.b64decode(value) for key, value in stored.items()}


def uids(objects):
    return {name: each["metadata"]["uid"] for name, each in objects.items()}


def test_the_namespace_refuses_a_pod_that_is_not_restricted(namespace):
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        namespace.kubectl("run", "plain", "--image=none")


@pytest.mark.parametrize(
    "values",
    [{}, EVERYTHING, ASSIGNED_IDS, REPLICATED],
    ids=["defaults", "everything", "assigned", "replicated"],
)
def test_all_pods_are_admitted_before_any_is_ready(namespace, values):
    # Helm 3 lets the server drop fields that it does not know, and kubectl does not.
    manifests = namespace.helm("template", "embedps", CHART, values=values)
    namespace.kubectl("apply", "--dry-run=server", "--validate=strict", "--filename=-", stdin=manifests)
    namespace.install(values)
    pods = namespace.pods(1 + values.get("nodes", 2))
    assert set(namespace.all("persistentvolumeclaims")) == {f"data-{name}" for name in pods}
    services = namespace.all("services")
    for name, pod in pods.items():
        spec = pod["spec"]
        assert not any("projected" in volume for volume in spec["volumes"]), "it has an API token"
        assert not spec["enableServiceLinks"]
        assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
        resources = spec["containers"][0]["resources"]
        assert resources["requests"]["memory"] == resources["limits"]["memory"]
        assert selects(services[spec["subdomain"]]["spec"]["selector"], pod)
        assert selects(services["embedps"]["spec"]["selector"], pod) == (
            name == "embedps-head-0" or "etcd" in values
        )


def test_scrapers_find_every_pod_at_the_port_that_it_serves(namespace):
    namespace.install({"metrics": EVERYTHING["metrics"]})
    monitor = namespace.all("podmonitors")["embedps"]["spec"]
    for pod in namespace.pods(3).values():
        assert selects(monitor["selector"]["matchLabels"], pod)
        container, port = pod["spec"]["containers"][0], pod["metadata"]["annotations"]["prometheus.io/port"]
        ports = {each["name"]: each["containerPort"] for each in container["ports"]}
        assert ports[monitor["podMetricsEndpoints"][0]["port"]] == int(port)
        assert f"--http-port={port}" in container["args"]


def test_releases_of_any_name_share_a_namespace(namespace):
    releases = ["a" * 52 + "1", "a" * 52 + "2", "b" * 39, "b" * 40, "7up", "v1.2", "v1-2"]
    for release in releases:
        namespace.install({"nodes": 1}, release)
    pods = namespace.pods(2 * len(releases))
    for service in namespace.all("services").values():
        selected = [pod for pod in pods.values() if selects(service["spec"]["selector"], pod)]
        assert len(selected) == (2 if service["spec"]["clusterIP"] == "None" else 1)


def test_tokens_and_volumes_outlive_upgrades_and_an_uninstall(namespace):
    namespace.install({})
    pods, tokens, claims = namespace.pods(3), tokens_in(namespace), namespace.all("persistentvolumeclaims")
    assert len(set(tokens.values())) == 3
    assert all(len(token) >= 32 for token in tokens.values())
    templates = {name: each["spec"] for name, each in namespace.all("statefulsets").items()}

    namespace.install({})
    assert {name: each["spec"] for name, each in namespace.all("statefulsets").items()} == templates
    assert tokens_in(namespace) == tokens

    namespace.helm("uninstall", "embedps")
    wait_until(lambda: not namespace.all("pods"), "the pods to go")
    namespace.install({})
    assert set(namespace.pods(3)) == set(pods)
    assert tokens_in(namespace) == tokens
    assert uids(namespace.all("persistentvolumeclaims")) == uids(claims)


def test_a_second_rendering_cannot_replace_the_tokens(namespace):
    def apply_a_rendering():
        namespace.kubectl("apply", "--filename=-", stdin=namespace.helm("template", "embedps", CHART))

    apply_a_rendering()
    tokens = tokens_in(namespace)
    with pytest.raises(Refused, match="immutable"):
        apply_a_rendering()
    assert tokens_in(namespace) == tokens


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"shards": 3}, "shards must stay 2"),
        ({"nodes": 1}, "nodes must be at least 2"),
        ({"replicas": 1}, "replicas must be at least 2"),
    ],
    ids=["shards", "nodes", "replicas"],
)
def test_a_serving_cluster_may_only_gain_nodes(namespace, values, message):
    # Only with one replica may there be one node.
    before = {"replicas": 2} if "replicas" in values else {}
    namespace.install(before)
    namespace.report_running(namespace.pods(3)["embedps-head-0"], ready=True)
    wait_until(lambda: namespace.all("statefulsets")["embedps-head"]["status"].get("readyReplicas"))
    with pytest.raises(Refused, match=message):
        namespace.install(values)
    assert {each["metadata"]["generation"] for each in namespace.all("statefulsets").values()} == {1}
    namespace.install({**before, "nodes": 3})
    assert "embedps-node-2" in namespace.pods(4)


def test_a_node_may_go_once_it_is_named_as_removed(namespace):
    namespace.install({"nodes": 3, "replicas": 3})
    namespace.report_running(namespace.pods(4)["embedps-head-0"], ready=True)
    wait_until(lambda: namespace.all("statefulsets")["embedps-head"]["status"].get("readyReplicas"))
    with pytest.raises(Refused, match="embedps-node-1 would go"):
        namespace.install({"nodes": 1, "replicas": 3, "removedNodes": ["embedps-node-2"]})
    namespace.install({"nodes": 2, "replicas": 3, "removedNodes": ["embedps-node-2"]})
    assert namespace.all("statefulsets")["embedps-node"]["spec"]["replicas"] == 2


def test_kubernetes_refuses_another_size_of_volume(namespace):
    namespace.install({})
    with pytest.raises(Refused, match=r"updates to statefulset spec .* are forbidden"):
        namespace.install({"node": {"storage": {"size": "40Gi"}}})


def test_an_upgrade_mends_a_release_that_never_served(namespace):
    namespace.install({"image": {"tag": "broken"}, "shards": 5, "nodes": 5})
    namespace.pods(6)
    namespace.install(EVERYTHING)

    def all_are_new():
        pods = namespace.all("pods").values()
        new = [pod for pod in pods if pod["spec"]["containers"][0]["image"] == "host:5000/ps:7"]
        for pod in new:
            namespace.report_running(pod, ready=True)
        return len(new) == len(pods) == 4

    wait_until(all_are_new)


def test_a_drain_takes_one_serving_pod_at_a_time(namespace):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
        namespace.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))

    namespace.install({})
    pods = namespace.pods(3)
    for pod in pods.values():
        namespace.report_running(pod, ready=True)
    wait_until(lambda: namespace.all("poddisruptionbudgets")["embedps"]["status"]["disruptionsAllowed"] == 1)
    evict("embedps-node-0")
    for name in ("embedps-node-1", "embedps-head-0"):
        with pytest.raises(Refused, match="disruption budget"):
            evict(name)
    namespace.report_running(pods["embedps-node-1"], ready=False)
    evict("embedps-node-1")
