# archive, prune and forget against a real S3 server.
. "$(dirname "$0")/../lib.sh"
environment core -e ".[all,test]"
bash tests/integration/services.sh install s3
"$BIN/python" -m pytest -q tests/integration/archive
