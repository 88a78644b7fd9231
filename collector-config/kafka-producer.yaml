# Applications -> this Collector -> Kafka. Run as many as you need; kafka-consumer.yaml reads the topic.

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
  kafka:
    brokers: ${env:KAFKA_BROKERS:-127.0.0.1:9092}
    traces:
      topic: ${env:KAFKA_TOPIC:-otel-witness-spans}
    partition_traces_by_id: true # one replica then sees a tool's span and its agent's
    timeout: 30s
    producer:
      required_acks: all
      compression: zstd
      # 40 MiB, above the receiver's limit. The topic's max.message.bytes must be as large.
      max_message_bytes: 41943040
      # A topic made with a broker's defaults has one partition and refuses messages over 1 MB.
      allow_auto_topic_creation: ${env:KAFKA_CREATE_TOPIC:-false}
    retry_on_failure:
      initial_interval: 200ms
      max_interval: 5s
      max_elapsed_time: 0 # never give up
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:QUEUE_BYTES:-4294967296}

extensions:
  file_storage:
    directory: ${env:STORAGE_DIR:-${env:HOME}/.local/state/otelcol/kafka-producer}
    create_directory: true
    directory_permissions: "0700" # queued spans hold prompts and arguments
    fsync: true

service:
  extensions: [file_storage]
  pipelines:
    # Add no sampler, filter or batch processor here. Give your backend a pipeline of its own, as in gateway.yaml.
    traces/witness:
      receivers: [otlp]
      exporters: [kafka]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: 127.0.0.1
                port: ${env:METRICS_PORT:-8889}
