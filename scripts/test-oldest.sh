#!/usr/bin/env bash
# Runs a part of the tests as on a GPU image: the oldest torch and transformers that are supported, and no Ray, vLLM,
# datasets or math-verify. Arguments go to pytest in place of that part. PYTHON names the interpreter; images have 3.12.
#
# torch 2.11 comes as a CUDA build, which does not import without NVIDIA's libraries, so .venv-oldest takes 5 GB.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv-oldest
pins=scripts/constraints-oldest.txt

# The copy of the pins is written last, so a build that was cut short or is out of date is done again.
if ! cmp -s "$pins" "$venv/constraints.txt"; then
    echo "Building $venv. This takes a few minutes." >&2
    "${PYTHON:-python3}" -m venv --clear "$venv"
    "$venv/bin/python" -m pip --quiet --disable-pip-version-check install --no-compile --no-deps --requirement "$pins"
    cp "$pins" "$venv/constraints.txt"
fi

part=(tests/models tests/text/test_{replies,end_tokens}.py)
(($#)) || set -- "${part[@]}"
exec "$venv/bin/python" -m pytest -q "$@"
