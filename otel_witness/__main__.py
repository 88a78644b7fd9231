from otel_witness.cli import main

main()
