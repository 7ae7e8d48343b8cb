#!/usr/bin/env bash
# Trains distilgpt2 against a sentiment classifier, and shows completions from before and after.
# Arguments are options of `async-rlhf train`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python scripts/examples/before_and_after.py --ckpt.output_dir "runs/quickstart-$(date +%Y%m%d-%H%M%S)" "$@"
