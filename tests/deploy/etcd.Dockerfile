# The etcd on this machine's PATH, where the official image has its own.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY etcd /usr/local/bin/etcd
