global:
  scrape_interval: 5s

scrape_configs:
  - job_name: embedps
    static_configs:
      # A node's own page has whichever replicas it runs.
      - targets: ["head:7778", "shard-0:7778", "shard-1:7778"]
