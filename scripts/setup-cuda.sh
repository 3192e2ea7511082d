# Sourced by the scripts that need a CUDA build of torch. Each version gets an environment of its own, of about 6 GB.
# TORCH chooses the version; the default is the one in requirements-test.txt.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
TORCH="${TORCH:-$(sed -n 's/^torch==//p' requirements-test.txt)}"
VENV="${VENV:-$PWD/.venv-torch-$TORCH}"
source scripts/setup.sh
