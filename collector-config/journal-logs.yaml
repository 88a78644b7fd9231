# Journals -> this Collector -> your log stack. Each line is one log record, whose body is the line unchanged.
# Run with --feature-gates=stanza.synchronousLogEmitter, or a crash can skip lines that were read but not yet queued.

receivers:
  file_log:
    include:
      - ${env:OTEL_WITNESS_HOME:-${env:HOME}/.local/share/otel-witness}/journals/*/records/*.jsonl
    start_at: beginning
    storage: file_storage
    include_file_path: true
    # A record's hash covers its exact bytes: trim nothing, split nothing, and wait for the newline.
    preserve_leading_whitespaces: true
    preserve_trailing_whitespaces: true
    max_log_size: 16MiB
    force_flush_period: 0
    retry_on_failure:
      enabled: true
      max_elapsed_time: 0 # never give up
    operators:
      - type: regex_parser
        parse_from: attributes["log.file.path"]
        parse_to: resource
        regex: /(?P<journal>[^/]+)/records/[^/]+$$
      - type: json_parser
        parse_to: attributes
        parse_ints: true
        on_error: send # a damaged line is evidence too
        timestamp:
          parse_from: attributes.time_us
          layout_type: epoch
          layout: us
        trace:
          trace_id:
            parse_from: attributes.trace_id
          span_id:
            parse_from: attributes.span_id

exporters:
  otlp_http/logs:
    endpoint: ${env:LOGS_ENDPOINT:-http://127.0.0.1:4320}
    retry_on_failure:
      max_elapsed_time: 0 # never give up
    sending_queue:
      storage: file_storage
      block_on_overflow: true # the journal can wait

extensions:
  file_storage:
    directory: ${env:STORAGE_DIR:-${env:HOME}/.local/state/otelcol/journal-logs}
    create_directory: true
    directory_permissions: "0700" # read positions and queued lines
    fsync: true

service:
  extensions: [file_storage]
  pipelines:
    logs/journals:
      receivers: [file_log]
      exporters: [otlp_http/logs]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: 127.0.0.1
                port: ${env:METRICS_PORT:-8891}
