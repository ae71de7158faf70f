# Three nodes, two replicas of each shard, and the catalog in an etcd that you run. See docs/kubernetes.md.
#
#   helm install embedps deploy/helm/embedps --values deploy/helm/values.replicated.yaml
shards: 3
nodes: 3
replicas: 2

node:
  antiAffinity: required
  zones: true

etcd:
  endpoints: [etcd-0.etcd:2379, etcd-1.etcd:2379, etcd-2.etcd:2379]
  caSecret: etcd-ca
  user: embedps
  passwordSecret: etcd-password
