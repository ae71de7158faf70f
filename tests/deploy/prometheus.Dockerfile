# Debian's Prometheus, started as the prom/prometheus image starts its own.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && apt-get download prometheus && dpkg-deb --extract prometheus_*.deb /unpacked \
    && install -d -o nobody /prometheus
USER nobody
ENTRYPOINT ["/unpacked/usr/bin/prometheus"]
CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]
