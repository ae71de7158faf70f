#!/bin/sh
# Makes the environment of the TFRA peer, whose TensorFlow needs older NumPy and protobuf than embedps.
# Usage: benchmarks/make-tfra-env.sh [FOLDER]. TFRA has wheels for Python 3.9 to 3.11; PYTHON picks one.
set -eu
folder=${1:-"$(dirname "$0")/../.venv-tfra"}
"${PYTHON:-python3.11}" -m venv "$folder"
# Not tensorflow-cpu: TFRA's libraries link against symbols that only the full build has.
"$folder/bin/pip" install --quiet tensorflow==2.16.2 tf-keras==2.16.0
"$folder/bin/pip" install --quiet --no-deps tensorflow-recommenders-addons==0.8.1
