#!/usr/bin/env bash
# Faults under the witness's SQLite, gunicorn with --preload, and inputs past their limits.
. "$(dirname "$0")/../lib.sh"

environment core -e ".[all,test]" gunicorn
debian gcc libc6-dev
"$BIN/python" -m pytest tests/integration/faults "$@"
