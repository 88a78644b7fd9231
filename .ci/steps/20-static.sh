. "$(dirname "$0")/../lib.sh"
environment core -e ".[all,test]" ruff mypy import-linter types-protobuf
"$BIN/ruff" check .
"$BIN/ruff" format --check .
"$BIN/mypy"
"$BIN/lint-imports"
