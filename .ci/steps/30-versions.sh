# The quick tests with every extra, then the SDK-facing ones on the SDKs that behave differently.
. "$(dirname "$0")/../lib.sh"
environment core -e ".[all,test]" opentelemetry-distro
"$BIN/pytest" -q
for sdk in "1.39.*" "1.45.*"; do
  environment "sdk-${sdk%.*}" -e ".[test]" "opentelemetry-sdk==$sdk"
  "$BIN/pytest" -q tests/spans tests/live
done
# The newest SDK can be ahead of the instrumentation package, which pins it.
environment sdk-newest -e ".[test]"
uv pip install --quiet --python "$BIN/python" --upgrade opentelemetry-sdk
"$BIN/pytest" -q tests/spans tests/live

# The newest Python that we support. Everything above runs on `python3`, which should be the oldest.
newest="$CACHE/python-3.14"
[ -x "$newest/bin/python" ] || micromamba create --quiet --yes --override-channels \
  --channel conda-forge --prefix "$newest" python=3.14
PYTHON="$newest/bin/python" environment newest -e ".[all,test]"
"$BIN/pytest" -q
