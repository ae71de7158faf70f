"""What the Helm chart renders for each value, and which values it refuses."""

import functools
import json

import pytest
import yaml

import embedps
from embedps_server.config import MAX_REPLICAS, MAX_SHARDS
from tests.support.kubernetes import CHART, Refused, helm, need, render

pytestmark = pytest.mark.slow

BOTH = ("head", "node")
POD = "spec.template.spec"
CONTAINER = f"{POD}.containers.0"
CLAIM = "spec.volumeClaimTemplates.0.spec"
URI = {"checkpoints.uri": "s3://bucket/a?region=eu-west-1&b=c"}
MONITOR = {"metrics.podMonitor.enabled": True}
ETCD = {"etcd.endpoints": ["e0:2379", "e1:2379"]}
CATALOG = "--catalog=etcd://e0:2379,e1:2379"
PODS = "embedps-pods.default.svc.cluster.local"
TWO = {"replicas": 2}
TOLERATION = {"key": "pool", "operator": "Exists"}

# The value that is tried comes last. Then: the objects that it changes, where, and to what or to hold what.
EFFECTS = [
    ({"image.repository": "host:5000/ps"}, BOTH, f"{CONTAINER}.image", f"host:5000/ps:{embedps.__version__}"),
    ({"image.tag": "7"}, BOTH, f"{CONTAINER}.image", "embedps:7"),
    ({"image.pullPolicy": "Always"}, BOTH, f"{CONTAINER}.imagePullPolicy", "Always"),
    ({"image.pullSecrets": ["pull"]}, BOTH, f"{POD}.imagePullSecrets", {"name": "pull"}),
    ({"shards": MAX_SHARDS}, ["head"], f"{CONTAINER}.args", f"--shards={MAX_SHARDS}"),
    ({"nodes": 1}, ["head"], f"{CONTAINER}.args", "--nodes=1"),
    ({"nodes": 1}, ["node"], "spec.replicas", 1),
    (TWO, ["head"], f"{CONTAINER}.args", "--replicas=2"),
    ({**TWO, "minReplicas": 2}, ["head"], f"{CONTAINER}.args", "--min-replicas=2"),
    ({**TWO, "repairAfterSeconds": 10**7}, ["head"], f"{CONTAINER}.args", "--repair-after=10000000"),
    ({"node.zones": True}, ["node"], f"{CONTAINER}.args", "--zone=$(ZONE)"),
    ({"node.zones": True}, ["node"], f"{POD}.topologySpreadConstraints.0.maxSkew", 1),
    (ETCD, ["head"], f"{CONTAINER}.args", f"{CATALOG}/default.embedps"),
    (ETCD, ["node"], f"{CONTAINER}.args", f"embedps-head-0.{PODS},{PODS}"),
    (ETCD, ["node"], f"{CONTAINER}.ports.2.name", "coordinator"),
    ({**ETCD, "etcd.name": "ours"}, ["head"], f"{CONTAINER}.args", f"{CATALOG}/ours"),
    ({**ETCD, "etcd.caSecret": "ca"}, BOTH, f"{POD}.volumes.3.secret.secretName", "ca"),
    (
        {**ETCD, "etcd.caSecret": "ca", "etcd.certSecret": "c"},
        BOTH,
        f"{POD}.volumes.4.secret.secretName",
        "c",
    ),
    ({"durability": "fsync"}, ["head"], f"{CONTAINER}.args", "--durability=fsync"),
    *(
        effect
        for role in BOTH
        for effect in [
            ({f"{role}.resources.requests.cpu": 3}, [role], f"{CONTAINER}.resources.requests.cpu", 3),
            ({f"{role}.resources.limits.memory": "9G"}, [role], f"{CONTAINER}.resources.limits.memory", "9G"),
            ({f"{role}.storage.size": "1.5Ti"}, [role], f"{CLAIM}.resources.requests.storage", "1.5Ti"),
            ({f"{role}.storage.className": "fast"}, [role], f"{CLAIM}.storageClassName", "fast"),
            ({f"{role}.nodeSelector": {"pool": "ps"}}, [role], f"{POD}.nodeSelector.pool", "ps"),
            ({f"{role}.tolerations": [TOLERATION]}, [role], f"{POD}.tolerations", TOLERATION),
        ]
    ),
    (
        {"node.antiAffinity": "required"},
        ["node"],
        f"{POD}.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution.0.topologyKey",
        "kubernetes.io/hostname",
    ),
    ({"tokens.existingSecret": "ours"}, BOTH, f"{POD}.volumes.2.secret.secretName", "ours"),
    ({"tokens.existingSecret": "ours"}, ["Secret"], "kind", None),
    ({"tls.existingSecret": "pem"}, BOTH, f"{POD}.volumes.3.secret.secretName", "pem"),
    (URI, ["head"], f"{CONTAINER}.args", f"--checkpoint-dir={URI['checkpoints.uri']}"),
    ({**URI, "checkpoints.credentialsSecret": "aws"}, BOTH, f"{CONTAINER}.envFrom.0.secretRef.name", "aws"),
    ({"checkpoints.existingClaim": "nfs"}, BOTH, f"{POD}.volumes.3.persistentVolumeClaim.claimName", "nfs"),
    ({"metrics.annotations": True}, BOTH, "spec.template.metadata.annotations", "prometheus.io/scrape"),
    (MONITOR, ["PodMonitor"], "spec.podMetricsEndpoints", {"port": "http", "path": "/metrics"}),
    ({**MONITOR, "metrics.podMonitor.labels": {"by": "us"}}, ["PodMonitor"], "metadata.labels.by", "us"),
    ({"disruptionBudget": False}, ["PodDisruptionBudget"], "kind", None),
    ({"terminationGracePeriodSeconds": 3600}, BOTH, f"{POD}.terminationGracePeriodSeconds", 3600),
    *(
        ({f"podSecurityContext.{field}": number}, BOTH, f"{POD}.securityContext.{field}", number)
        for field in ("runAsUser", "runAsGroup", "fsGroup")
        for number in (1000680000, None)
    ),
    ({"serviceAccountName": "ps"}, BOTH, f"{POD}.serviceAccountName", "ps"),
    ({"priorityClassName": "high"}, BOTH, f"{POD}.priorityClassName", "high"),
    ({"podLabels": {"team": "7"}}, BOTH, "spec.template.metadata.labels.team", "7"),
    ({"podAnnotations": {"team": "7"}}, BOTH, "spec.template.metadata.annotations.team", "7"),
    ({"clusterDomain": "k8s"}, ["node"], f"{CONTAINER}.args", "embedps-head-0.embedps-pods.default.svc.k8s"),
    ({"ipv6": True}, BOTH, f"{CONTAINER}.args", "--host=::"),
]


@pytest.fixture(autouse=True)
def _helm():
    need("helm")


def nested(settings):
    values = {}
    for path, value in settings.items():
        *parents, leaf = path.split(".")
        functools.reduce(lambda inner, key: inner.setdefault(key, {}), parents, values)[leaf] = value
    return values


@functools.cache
def rendered(values_as_json):
    """The objects by their component, or else their kind."""
    objects = render(json.loads(values_as_json))
    return {
        each["metadata"]["labels"].get("app.kubernetes.io/component", each["kind"]): each for each in objects
    }


def holds(settings, name, path, expected):
    found = rendered(json.dumps(nested(settings))).get(name)
    for step in path.split("."):
        found = found and (dict(enumerate(found)).get(int(step)) if step.isdigit() else found.get(step))
    return expected in found if isinstance(found, list | dict) else found == expected


def leaves(values, prefix=""):
    for key, value in values.items():
        yield from leaves(value, f"{prefix}{key}.") if value and isinstance(value, dict) else [prefix + key]


@pytest.mark.parametrize(
    ("settings", "names", "path", "expected"), EFFECTS, ids=[[*e[0]][-1] for e in EFFECTS]
)
def test_a_value_has_its_effect(settings, names, path, expected):
    without_it = dict(list(settings.items())[:-1])
    for name in names:
        assert holds(settings, name, path, expected)
        assert not holds(without_it, name, path, expected)


LOGIN = {"etcd.user": "ps", "etcd.passwordSecret": "login"}


def test_the_login_for_etcd_reaches_every_pod():
    for name in BOTH:
        assert holds(ETCD | LOGIN, name, f"{CONTAINER}.args", "--etcd-user=ps")
        assert holds(ETCD | LOGIN, name, f"{POD}.volumes.3.secret.secretName", "login")
        assert holds(
            ETCD | LOGIN, name, f"{CONTAINER}.volumeMounts.4.mountPath", "/etc/embedps/etcd-password"
        )


def test_every_value_is_tried():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    # That one acts only on an upgrade, which test_chart_api.py makes.
    assert set(leaves(defaults)) == {[*effect[0]][-1] for effect in EFFECTS} | {*LOGIN, "removedNodes"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"replicaCount": 3}, "replicaCount"),
        *(
            ({f"{parent}.typo": "x"}, "typo")
            for parent in (
                *("image", "head", "node", "node.resources", "node.storage", "tokens", "tls", "checkpoints"),
                *("metrics", "metrics.podMonitor", "podSecurityContext", "etcd"),
            )
        ),
        ({"shards": 0}, "shards"),
        ({"shards": MAX_SHARDS + 1}, "shards"),
        ({"nodes": 1.5}, "nodes"),
        ({"replicas": 3}, "not be more than nodes"),
        ({"replicas": MAX_REPLICAS + 1, "nodes": 9}, "replicas"),
        ({"minReplicas": 2}, "not be more than replicas"),
        ({**TWO, "durability": "none"}, "journal or fsync"),
        ({"repairAfterSeconds": 60}, "needs two replicas"),
        ({**TWO, "repairAfterSeconds": 5}, "repairAfterSeconds"),
        ({"etcd.endpoints": ["https://etcd:2379"]}, "endpoints"),
        ({"etcd.caSecret": "ca"}, "need etcd.endpoints"),
        ({**ETCD, "etcd.certSecret": "c"}, "needs etcd.caSecret"),
        ({**ETCD, "etcd.user": "ps"}, "go together"),
        ({"durability": "always"}, "durability"),
        ({"image.tag": 1.10}, "tag"),
        ({"node.antiAffinity": "hard"}, "antiAffinity"),
        ({"node.resources.limits.memory": None}, "memory"),
        ({"node.resources.limits.memory": "512m"}, "memory"),
        ({"head.storage.size": "10GB"}, "size"),
        ({"podSecurityContext.runAsUser": 0}, "runAsUser"),
        ({"ipv6": "false"}, "ipv6"),
        ({"checkpoints.uri": "/mnt/checkpoints"}, "uri"),
        ({"checkpoints.uri": "file:///tmp/checkpoints"}, "existingClaim"),
        ({"checkpoints.uri": "s3://KEY:SEC/RET@bucket"}, "credentialsSecret"),
        ({**URI, "checkpoints.existingClaim": "nfs"}, "not both"),
        ({"checkpoints.credentialsSecret": "aws"}, "needs checkpoints.uri"),
        ({"metrics.podMonitor.labels": {"by": "us"}}, "needs metrics.podMonitor.enabled"),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(settings, named):
    with pytest.raises(Refused, match=named):
        render(nested(settings))


def test_helm_lint_finds_nothing():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)


def test_with_existing_tokens_every_rendering_is_the_same():
    values = {"tokens": {"existingSecret": "ours"}}
    assert render(values) == render(values)
