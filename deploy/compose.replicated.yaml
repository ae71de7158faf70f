# A head and three nodes, with two replicas of each shard and the catalog in etcd. See docs/compose.md.
#
#   docker compose -f deploy/compose.replicated.yaml up --build --wait
name: embedps-replicated

x-coordinators: &coordinators
  EMBEDPS_ADDRESS: head:7780,node-0:7780,node-1:7780,node-2:7780

x-member: &member
  # A replica's port follows it from node to node, so none is published: trainers join the network.
  ports: !reset []
  networks: [default, catalog]
  environment: *coordinators

x-node: &node
  <<: *member
  extends: {file: compose.yaml, service: shard-0}

services:
  tokens:
    extends: {file: compose.yaml, service: tokens}

  # One member, with no login, on a network that trainers are not in. Across machines, run three.
  etcd:
    image: gcr.io/etcd-development/etcd:v3.6.5
    command:
      - /usr/local/bin/etcd
      - --data-dir=/var/lib/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
      - --log-level=warn
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 512m
    networks: [catalog]
    volumes: ["etcd:/var/lib/etcd"]

  head:
    <<: *member
    extends: {file: compose.yaml, service: head}
    command:
      - psctl
      - up
      - --shards=3
      - --replicas=2
      - --nodes=3
      - --repair-after=${EMBEDPS_REPAIR_AFTER:-300}
      - --catalog=etcd://etcd:2379/embedps
      - --host=0.0.0.0
      - --advertise=head
      - --checkpoint-dir=/var/lib/embedps/checkpoints
      - --read-token-file=/var/lib/embedps/read-token/value
      - --http-port=7778

  # Each names the others, so that one with an empty volume finds the cluster without the head.
  node-0:
    <<: *node
    command: [psctl, join, "head,node-1,node-2", --host=0.0.0.0, --advertise=node-0, --http-port=7778]
    volumes: ["node-0:/var/lib/embedps/data"]

  node-1:
    <<: *node
    command: [psctl, join, "head,node-0,node-2", --host=0.0.0.0, --advertise=node-1, --http-port=7778]
    volumes: ["node-1:/var/lib/embedps/data"]

  node-2:
    <<: *node
    command: [psctl, join, "head,node-0,node-1", --host=0.0.0.0, --advertise=node-2, --http-port=7778]
    volumes: ["node-2:/var/lib/embedps/data"]

  # With COMPOSE_PROFILES=grown. For a further node, copy this with another name and volume.
  node-3:
    <<: *node
    profiles: [grown]
    command: [psctl, join, "head,node-0,node-1", --host=0.0.0.0, --advertise=node-3, --http-port=7778]
    volumes: ["node-3:/var/lib/embedps/data"]

  # docker compose -f deploy/compose.replicated.yaml run --rm demo
  demo:
    extends: {file: compose.yaml, service: demo}
    environment: *coordinators

  # docker compose -f deploy/compose.replicated.yaml --profile monitoring up --wait
  prometheus:
    extends: {file: compose.yaml, service: prometheus}
    volumes: ["./monitoring/prometheus.replicated.yml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    extends: {file: compose.yaml, service: grafana}

networks:
  catalog:
    internal: true

volumes:
  token:
  read-token:
  join-token:
  checkpoints:
  etcd:
  head:
  node-0:
  node-1:
  node-2:
  node-3:
  prometheus:
