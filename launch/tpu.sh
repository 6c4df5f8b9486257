#!/usr/bin/env bash
# Every worker of a TPU VM, each with this checkout in ~/jaxfid:
#   TPU_NAME=mine ZONE=us-east5-a launch/tpu.sh +experiment=boolq_word mesh.model=4
# The worker that JAX numbers 0 keeps the store and writes the report.
set -euo pipefail

exec gcloud compute tpus tpu-vm ssh "${TPU_NAME:?Set TPU_NAME}" --zone "${ZONE:?Set ZONE}" \
  --worker all --command "
    set -e
    cd ~/jaxfid
    [ -d .venv ] || ${PYTHON:-python3} -m venv .venv
    .venv/bin/python -m pip install --quiet --editable '.[tpu]'
    .venv/bin/python -m jaxfid distributed.enabled=true $(printf '%q ' "$@")"
