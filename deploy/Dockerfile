# Build from the repository's root: docker build -f deploy/Dockerfile -t embedps .
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

COPY pyproject.toml constraints.txt README.md /src/
COPY client /src/client
COPY server /src/server
RUN python -m pip install --no-cache-dir -c /src/constraints.txt /src

# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home embedps \
    && install -d -o embedps -g embedps -m 700 /var/cache/embedps /var/lib/embedps/data \
        /var/lib/embedps/checkpoints /var/lib/embedps/token /var/lib/embedps/join-token
USER 10001
WORKDIR /home/embedps

# Numba compiles for the builder's CPU. On another model a container compiles again, into this folder.
ENV NUMBA_CACHE_DIR=/var/cache/embedps
RUN python -c "import embedps, embedps_server.service.shard_server"

ENV EMBEDPS_DATA_DIR=/var/lib/embedps/data
EXPOSE 7780 7781 7782
CMD ["psctl", "up", "--host", "0.0.0.0"]
