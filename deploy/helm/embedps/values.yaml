# See docs/kubernetes.md.

# Build it from deploy/Dockerfile, and push it where your cluster can pull it.
image:
  repository: embedps
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# What a new cluster begins with. Leave it as it is afterwards: psctl scale changes the number.
shards: 2
# The pods that hold the shards. More of them get theirs from psctl scale or psctl rebalance.
nodes: 2
# To lower `nodes`: the pods that go, once psctl node drain and psctl node remove have been run on them.
removedNodes: []
# Copies of each shard, each on another node. Like `shards`, it is what a new cluster begins with.
replicas: 1
# With fewer of a shard's replicas in step, changes wait.
minReplicas: 1
# How long a node may be away before its replicas are rebuilt on others. 0 means the default, 300.
repairAfterSeconds: 0
# journal, fsync or none: see docs/durability.md.
durability: journal

head:
  resources:
    requests: {cpu: 250m}
    limits: {memory: 1Gi}
  storage:
    size: 1Gi
    # Default: the cluster's.
    className: ""
  nodeSelector: {}
  tolerations: []

node:
  resources:
    requests: {cpu: "1"}
    # The tables of a node's shards may take up to 70% of this.
    limits: {memory: 4Gi}
  storage:
    # Up to 7 times what the tables take in memory.
    size: 20Gi
    className: ""
  nodeSelector: {}
  tolerations: []
  # Whether a machine for each node is preferred or required.
  antiAffinity: preferred
  # Spread the nodes over zones, and a shard's replicas too. For the latter, Kubernetes must copy the
  # label topology.kubernetes.io/zone from machines to pods (PodTopologyLabelsAdmission).
  zones: false

# An etcd that you run, for the catalog. With it, every node can take over from the head.
etcd:
  # Such as [etcd-0.etcd:2379, etcd-1.etcd:2379, etcd-2.etcd:2379].
  endpoints: []
  # Tells this cluster's keys from others'. Default: the namespace and the release.
  name: ""
  # A Secret with the key ca.crt. Turns TLS on.
  caSecret: ""
  # A Secret with the keys tls.crt and tls.key, if etcd asks for a certificate.
  certSecret: ""
  user: ""
  # A Secret with the key password.
  passwordSecret: ""

tokens:
  # A Secret with the keys token, read-token and join-token. Default: one is generated.
  # Set it if you apply the output of helm template, as Argo CD does.
  existingSecret: ""

tls:
  # A Secret with the keys tls.crt, tls.key and ca.crt. Turns TLS on.
  existingSecret: ""

# Checkpoints need either uri or existingClaim.
checkpoints:
  # Such as s3://bucket/prefix?region=eu-west-1.
  uri: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""
  # A ReadWriteMany claim.
  existingClaim: ""

metrics:
  # Add prometheus.io/scrape, port and path to the pods.
  annotations: false
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}

# Let a drain take only one pod at a time.
disruptionBudget: true
# A pod that is asked to stop writes snapshots.
terminationGracePeriodSeconds: 600

# Any but root. Set all three to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# One that exists, such as for a cloud identity. Its API token is never mounted.
serviceAccountName: ""
priorityClassName: ""
podLabels: {}
podAnnotations: {}

clusterDomain: cluster.local
# Set it where the pods' first address is IPv6.
ipv6: false
