apiVersion: 1

providers:
  - name: embedps
    type: file
    options:
      path: /etc/grafana/dashboards
