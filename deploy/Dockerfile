# Build from the repository's root: docker build -f deploy/Dockerfile -t embedps .
ARG BASE_IMAGE=python:3.11-slim

# Only a change to this list, or to the pinned versions, installs the dependencies again.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml constraints.txt /pins/
RUN cd /pins \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\\n')" \
        >requirements.txt

FROM ${BASE_IMAGE} AS dependencies
COPY --from=requirements /pins/*.txt /pins/
RUN python -m pip install --no-cache-dir -c /pins/constraints.txt -r /pins/requirements.txt

FROM dependencies
# A new volume takes its owner and mode from the folder that it is mounted on, and must suit any user id.
# What a node puts there is private to its user.
RUN useradd --uid 10001 --no-create-home embedps \
    && install -d -o embedps -g embedps -m 755 /home/embedps \
    && install -d -o embedps -g embedps -m 1777 /var/lib/embedps/data /var/lib/embedps/checkpoints \
        /var/lib/embedps/token /var/lib/embedps/read-token /var/lib/embedps/join-token
WORKDIR /home/embedps
ENV EMBEDPS_DATA_DIR=/var/lib/embedps/data
EXPOSE 7780 7781 7782
CMD ["psctl", "up", "--host", "0.0.0.0"]

# All that .dockerignore lets in. The imports compile the kernels for the builder's CPU model.
COPY . /src
RUN python -m pip install --no-cache-dir --no-deps /src \
    && python -c "from embedps import *; import embedps_server.shard.server"
USER 10001
