# The README's two commands, as a new user runs them. Tests of an extra that they lack may skip.
. "$(dirname "$0")/../lib.sh"
sh examples/demo.sh
FAIL_ON_SKIP= .venv/bin/pytest -q
