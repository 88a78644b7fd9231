"""Benchmarks. `benchmarks/run.sh` runs them all and writes docs/performance.md."""
