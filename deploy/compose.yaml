# A head and two shard nodes. See docs/compose.md.
#
#   docker compose -f deploy/compose.yaml up --build --wait
name: embedps

x-embedps: &embedps
  # Every service builds the same layers, so only the first takes time.
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
  init: true
  # Any user id will do, as long as it stays the one that wrote the volumes.
  user: ${EMBEDPS_USER:-10001}
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node: &node
  <<: *embedps
  restart: unless-stopped
  # Ray's object store needs more than Docker's 64 MB.
  shm_size: 512mb
  # A clean stop writes snapshots.
  stop_grace_period: 5m
  environment:
    EMBEDPS_ADDRESS: head:7780
    EMBEDPS_DATA_DIR: /var/lib/embedps/data
    EMBEDPS_TOKEN_FILE: /var/lib/embedps/token/value
    EMBEDPS_JOIN_TOKEN_FILE: /var/lib/embedps/join-token/value
  depends_on:
    tokens:
      condition: service_completed_successfully
  healthcheck:
    test: [CMD, psctl, health, --http-port=7778]
    interval: 10s
    timeout: 8s
    retries: 3
    start_period: 3m

services:
  # Generates, once, the token for clients, one that may only read, and the one that nodes join with.
  tokens:
    <<: *embedps
    network_mode: none
    mem_limit: 128m
    command:
      - python
      - -c
      - |
        import pathlib, secrets
        for name in ("token", "read-token", "join-token"):
            file = pathlib.Path("/var/lib/embedps", name, "value")
            if not file.exists() or not file.read_text():
                file.touch(mode=0o600)
                file.write_text(secrets.token_urlsafe(32))
    volumes:
      - token:/var/lib/embedps/token
      - read-token:/var/lib/embedps/read-token
      - join-token:/var/lib/embedps/join-token

  head:
    <<: *node
    mem_limit: ${EMBEDPS_HEAD_MEMORY:-2g}
    command:
      - psctl
      - up
      - --shards=2
      - --nodes=2
      - --host=0.0.0.0
      - --advertise=head
      - --checkpoint-dir=/var/lib/embedps/checkpoints
      - --read-token-file=/var/lib/embedps/read-token/value
      - --socket-port=8880
      - --metrics-port=9780
      - --http-port=7778
    ports: ["127.0.0.1:7780:7780"]
    volumes:
      - head:/var/lib/embedps/data
      - read-token:/var/lib/embedps/read-token:ro
      - checkpoints:/var/lib/embedps/checkpoints
      - token:/var/lib/embedps/token:ro
      - join-token:/var/lib/embedps/join-token:ro

  # Each node has ports of its own, for trainers on the host. A replica takes one, and the one 1100 higher.
  shard-0:
    <<: *node
    mem_limit: ${EMBEDPS_SHARD_MEMORY:-4g}
    command: [psctl, join, head, --host=0.0.0.0, --advertise=shard-0, --published-on-loopback, --http-port=7778,
              "--ports=7781,7801-7807"]
    ports: ["127.0.0.1:7781:7781", "127.0.0.1:7801-7807:7801-7807",
            "127.0.0.1:8881:8881", "127.0.0.1:8901-8907:8901-8907"]
    volumes:
      - shard-0:/var/lib/embedps/data
      - checkpoints:/var/lib/embedps/checkpoints
      - token:/var/lib/embedps/token:ro
      - join-token:/var/lib/embedps/join-token:ro

  shard-1:
    <<: *node
    mem_limit: ${EMBEDPS_SHARD_MEMORY:-4g}
    command: [psctl, join, head, --host=0.0.0.0, --advertise=shard-1, --published-on-loopback, --http-port=7778,
              "--ports=7782,7811-7817"]
    ports: ["127.0.0.1:7782:7782", "127.0.0.1:7811-7817:7811-7817",
            "127.0.0.1:8882:8882", "127.0.0.1:8911-8917:8911-8917"]
    volumes:
      - shard-1:/var/lib/embedps/data
      - checkpoints:/var/lib/embedps/checkpoints
      - token:/var/lib/embedps/token:ro
      - join-token:/var/lib/embedps/join-token:ro

  # With COMPOSE_PROFILES=grown. For a further node, copy this with another name, volume and ports.
  shard-2:
    <<: *node
    profiles: [grown]
    mem_limit: ${EMBEDPS_SHARD_MEMORY:-4g}
    command: [psctl, join, head, --host=0.0.0.0, --advertise=shard-2, --published-on-loopback, --http-port=7778,
              --ports=7821-7828]
    ports: ["127.0.0.1:7821-7828:7821-7828", "127.0.0.1:8921-8928:8921-8928"]
    volumes:
      - shard-2:/var/lib/embedps/data
      - checkpoints:/var/lib/embedps/checkpoints
      - token:/var/lib/embedps/token:ro
      - join-token:/var/lib/embedps/join-token:ro

  # docker compose -f deploy/compose.yaml run --rm demo
  demo:
    <<: *embedps
    profiles: [demo]
    mem_limit: 1g
    command: [python, /var/lib/embedps/demo.py]
    environment:
      EMBEDPS_ADDRESS: head:7780
      EMBEDPS_TOKEN_FILE: /var/lib/embedps/token/value
    volumes:
      - ./demo.py:/var/lib/embedps/demo.py:ro
      - token:/var/lib/embedps/token:ro
    depends_on:
      head:
        condition: service_healthy

  # docker compose -f deploy/compose.yaml --profile monitoring up --wait
  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    mem_limit: 1g
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    mem_limit: 1g
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Read-only, with no accounts.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/embedps.json
    volumes:
      - ./monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/embedps.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/embedps.yml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/embedps.json:ro
    depends_on: [prometheus]

volumes:
  token:
  read-token:
  join-token:
  checkpoints:
  head:
  shard-0:
  shard-1:
  shard-2:
  prometheus:
