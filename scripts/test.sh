#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest: `-m slow` runs those that start whole programs.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
case "$*" in
"" | "-m slow") set -- "$@" --numprocesses 2 --dist loadfile ;; # each process starts a Ray of its own
esac
exec .venv/bin/python -m pytest -q "$@"
