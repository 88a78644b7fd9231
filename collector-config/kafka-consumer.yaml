# Kafka -> this Collector -> one `otel-witness serve` replica. Run one such pair for each replica.

receivers:
  kafka:
    brokers: ${env:KAFKA_BROKERS:-127.0.0.1:9092}
    traces:
      topics: ["${env:KAFKA_TOPIC:-otel-witness-spans}"]
    group_id: ${env:KAFKA_GROUP:-otel-witness}
    initial_offset: earliest
    # An offset moves only once `serve` has the message on disk. A message that `serve` refuses
    # (a wrong token, say) stops its partition and stays in Kafka.
    message_marking:
      after: true
      on_error: false
      on_permanent_error: false
    error_backoff:
      enabled: true
      initial_interval: 200ms
      max_interval: 5s
      multiplier: 1.5
      max_elapsed_time: 0 # never give up
    # Each message holds one trace's spans, so send several at a time.
    partition_processing:
      independent: true
      max_in_flight:
        records: 16
        bytes: 67108864 # 64 MiB

exporters:
  otlp_http/witness:
    endpoint: ${env:WITNESS_ENDPOINT:-http://127.0.0.1:4319}
    headers:
      Authorization: Bearer ${env:OTEL_WITNESS_TOKEN:-}
    # Kafka is the queue, and the receiver retries. A queue here would report success before `serve` did.
    sending_queue:
      enabled: false
    retry_on_failure:
      enabled: false

service:
  pipelines:
    traces/witness:
      receivers: [kafka]
      exporters: [otlp_http/witness]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: 127.0.0.1
                port: ${env:METRICS_PORT:-8890}
