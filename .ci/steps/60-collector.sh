#!/usr/bin/env bash
# The pipelines in collector-config/, against a real Collector, Kafka broker, S3 server and Node.js programs.
. "$(dirname "$0")/../lib.sh"

environment core -e ".[all,test]"
tests/integration/services.sh install collector kafka s3 node
"$BIN/python" -m pytest tests/integration/collector
