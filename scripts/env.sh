# Sourced by the other scripts: creates .venv if needed, installs the project with the extras
# named in $1, and activates it. Set TORCH to try another release, such as TORCH=torch==2.11.0.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
wanted="${TORCH:-torch==2.13.0} .[$1] $(cksum < pyproject.toml)"
if ! grep -qxF "$wanted" .venv/installed 2>/dev/null; then
    echo "Installing into .venv, which takes a minute or two the first time..." >&2
    python -m pip install --quiet "${TORCH:-torch==2.13.0}"
    python -m pip install --quiet --editable ".${1:+[$1]}"
    echo "$wanted" > .venv/installed
fi
