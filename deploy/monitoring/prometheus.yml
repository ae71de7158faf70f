global:
  scrape_interval: 5s

scrape_configs:
  - job_name: embedps
    static_configs:
      - targets: ["head:9780", "shard-0:9781", "shard-1:9782"]
