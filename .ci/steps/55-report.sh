#!/usr/bin/env bash
# The HTML report, in headless Chromium.
. "$(dirname "$0")/../lib.sh"

debian chromium fonts-dejavu-core
environment report -e ".[test]" playwright
"$BIN/python" -m pytest tests/integration/report
