"""One thin module per framework, installed as `otel_witness.instrumentations`.

Each has a `SOURCE` and an `install(patches)`, and is imported only after its framework is.
"""
