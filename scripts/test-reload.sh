#!/usr/bin/env bash
# Tests the weight sync into the makers' vLLM, without a GPU. Arguments go to pytest.
#
# This builds .venv-reload (x86-64 Linux, about 9 GB) with what `pip install '.[vllm]'` gives a user.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv-reload
constraints=scripts/constraints-reload.txt

# The stamp is written last, so a build that was cut short or is out of date is done again.
stamp=$(cat pyproject.toml "$constraints" | cksum)
if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$stamp" ]; then
    echo "Setting up $venv. This takes a few minutes." >&2
    cmp -s "$constraints" "$venv/constraints.txt" || "${PYTHON:-python3}" -m venv --clear "$venv"
    PIP_CONSTRAINT=$constraints "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
        --editable '.[vllm]' pytest pytest-asyncio pytest-timeout
    cp "$constraints" "$venv/constraints.txt"
    echo "$stamp" >"$venv/.installed"
fi

# In a shared cache, this vLLM and that of test-vllm.sh would keep replacing each other's notes on the models.
export VLLM_CACHE_ROOT=$PWD/$venv/cache

"$venv/bin/python" -m scripts.check_pins
exec "$venv/bin/python" -m pytest -m vllm tests/engines/vllm/test_{reload,signatures,arguments}.py "$@"
