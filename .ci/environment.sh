# Sourced by `run` and `release`. It makes a fresh environment that holds only what the README installs.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
source "$work/venv/bin/activate"
export TRITON_CACHE_DIR=$work/triton TRITON_DISABLE_LINE_INFO=1
# Huge pages spare the compilers many page faults.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
# The tests start hundreds of processes. Each module is compiled once, when the first of them imports it.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$work/bytecode PIP_COMPILE=0
# With torch loaded, collecting garbage at Python's usual pace takes a tenth of their time.
site_packages() { python -c 'import site; print(site.getsitepackages()[0])'; }
echo "import gc; gc.set_threshold(100_000)" >"$(site_packages)/gc.pth"

step() { echo "At $SECONDS s: $1"; }

# Some tests wait for a timeout, so there is one worker more than there are cores.
tests() { python -m pytest -q -n $(($(nproc) + 1)) --dist worksteal --basetemp "$(mktemp -d -p "$work")" "$@"; }

# The real engines come without their dependencies, which are several GB of GPU libraries.
install_extras() {
    pip install -q -e '.[dev]' -r .ci/engine-needs.txt
    pip install -q --no-deps --target "$work/engines" -r .ci/engines.txt
    export PYTHONPATH=$work/engines
}

step "install"
pip install -q --upgrade pip
# This Triton is the one that vLLM pins. This torch is the latest with a small build for CPUs.
pip install -q torch==2.13.0 triton==3.8.0
pip install -q '.[test]'
