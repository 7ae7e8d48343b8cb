#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest: `-m slow` runs those that start whole programs.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# Each process starts a Ray of its own. Quick tests often wait for timers, and slow ones start several processes.
case "$*" in
"") set -- --numprocesses 3 --dist loadfile ;;
"-m slow") set -- "$@" --numprocesses 2 --dist loadfile ;;
esac
exec .venv/bin/python -m pytest -q "$@"
