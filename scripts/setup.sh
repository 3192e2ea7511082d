# Sourced by the other scripts: makes the virtual environment if it is missing or out of date, and enters it.
# VENV, PYTHON, TORCH and EXTRA_PACKAGES choose another folder, interpreter, torch version or further packages.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV="${VENV:-$PWD/.venv}"
TORCH="${TORCH:-2.13.0}"
wanted="$PWD $TORCH ${EXTRA_PACKAGES:-} $(cksum < pyproject.toml)"
if [ "$(cat "$VENV/installed" 2>/dev/null)" != "$wanted" ]; then
  echo "Setting up $VENV with torch $TORCH" >&2
  "${PYTHON:-python3}" -m venv "$VENV"
  # shellcheck disable=SC2086
  "$VENV/bin/python" -m pip install --quiet "torch==$TORCH" --editable '.[dev]' ${EXTRA_PACKAGES:-} \
    > "$VENV/install.log" 2>&1 || { cat "$VENV/install.log" >&2; exit 1; }
  echo "$wanted" > "$VENV/installed"
fi
export VIRTUAL_ENV="$VENV" PATH="$VENV/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE
