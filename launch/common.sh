# Shared by the scripts here, which source it from the root of the checkout.

fail() {
  echo "Error: $*" >&2
  exit 1
}

# Whether a program is a Python that jaxfid supports.
supported() {
  "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null
}

find_python() {
  local name
  for name in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if supported "$name"; then
      echo "$name"
      return
    fi
  done
  fail "jaxfid needs Python 3.11 to 3.13${PYTHON:+, which $PYTHON is not}. Install one, and name it in PYTHON."
}

# Installs jaxfid with these extras, at the tested versions.
# A .venv with no pip, or the wrong Python, is made anew.
install_with() {
  local python
  if ! { supported .venv/bin/python && .venv/bin/python -m pip --version >/dev/null 2>&1; }; then
    python="$(find_python)"
    "$python" -m venv --clear .venv
  fi
  .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$1]"
}
