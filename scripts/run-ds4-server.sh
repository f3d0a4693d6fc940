#!/usr/bin/env bash
# `vllm-ds4 serve`, with the keys also taken from the environment and the profile optional:
#   GPUS=0,1,2 TP=3 BACKEND=b12x-a16 MODE=standard-mtp2 scripts/run-ds4-server.sh
#   MODE=dspark scripts/run-ds4-server.sh 3x-rtxpro6000 --dry-run
set -euo pipefail
command -v vllm-ds4 >/dev/null || PATH="$(dirname "$(readlink -f "$0")")/../.venv/bin:$PATH"
exec vllm-ds4 serve --from-env "$@"
