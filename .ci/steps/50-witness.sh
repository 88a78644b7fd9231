#!/usr/bin/env bash
# Our journals against litewitness and Go's sumdb packages, and our signer against SoftHSM.
. "$(dirname "$0")/../lib.sh"

TORCHWOOD=v0.6.1 # v0.10.0 and later need Go 1.27
export GOBIN="$CACHE/torchwood-$TORCHWOOD"

environment core -e ".[all,test]"
debian softhsm2 openssh-client
# Unoptimised code compiles much sooner.
[ -x "$GOBIN/litewitness" ] || CGO_ENABLED=0 go install -gcflags='all=-N -l -dwarf=false' \
  filippo.io/torchwood/cmd/{litewitness,witnessctl}@$TORCHWOOD
PATH="$GOBIN:$PATH" "$BIN/python" -m pytest tests/integration/witness "$@"
