# Applications -> this Collector -> your tracing backend, and `otel-witness serve`.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:RECEIVER_GRPC:-127.0.0.1:4317}
        max_recv_msg_size_mib: 32
      http:
        endpoint: ${env:RECEIVER_HTTP:-127.0.0.1:4318}
        max_request_body_size: 33554432 # 32 MiB

exporters:
  otlp_http/backend:
    endpoint: ${env:BACKEND_ENDPOINT:-http://127.0.0.1:4320}

  otlp_http/witness:
    endpoint: ${env:WITNESS_ENDPOINT:-http://127.0.0.1:4319}
    headers:
      Authorization: Bearer ${env:OTEL_WITNESS_TOKEN:-}
    retry_on_failure:
      initial_interval: 200ms
      max_interval: 5s
      max_elapsed_time: 0 # never give up
    # Requests are not merged, so one that `serve` refuses takes no other sender's spans with it.
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:QUEUE_BYTES:-4294967296}

extensions:
  file_storage:
    directory: ${env:STORAGE_DIR:-${env:HOME}/.local/state/otelcol/gateway}
    create_directory: true
    directory_permissions: "0700" # queued spans hold prompts and arguments
    fsync: true

service:
  extensions: [file_storage]
  pipelines:
    # Sampling and filtering go here.
    traces/backend:
      receivers: [otlp]
      exporters: [otlp_http/backend]
    # Add no sampler, filter or batch processor. Ordinary spans link tools to their agents,
    # and a processor would hold acknowledged spans in memory, ahead of the queue.
    traces/witness:
      receivers: [otlp]
      exporters: [otlp_http/witness]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: 127.0.0.1
                port: ${env:METRICS_PORT:-8888}
