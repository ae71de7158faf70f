apiVersion: v2
name: embedps
description: A sharded, evicting, crash-safe parameter server for embedding tables
version: 0.2.0
appVersion: 0.2.0
# For the disruption budget's unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
