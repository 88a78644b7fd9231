# Set OTEL_WITNESS_TOKEN, then choose `gateway` or `kafka`, and add `logs` if you want it:
#   docker compose --profile gateway up --build
name: otel-witness

x-token: &token
  OTEL_WITNESS_TOKEN: ${OTEL_WITNESS_TOKEN:?set it to a long random string}

x-witness: &witness
  build: { context: .., dockerfile: collector-config/Dockerfile, target: witness }
  environment: *token
  restart: unless-stopped

x-collector: &collector
  build: { context: .., dockerfile: collector-config/Dockerfile, target: collector }
  restart: unless-stopped

# The Collector asks senders for no credentials, so its ports are published on loopback only.
x-otlp-ports: &otlp-ports ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]

x-consumer: &consumer
  <<: *collector
  profiles: [kafka]
  command: [--config, /etc/otelcol/kafka-consumer.yaml]

services:
  witness:
    <<: *witness
    volumes: ["home:/data"]

  gateway:
    <<: *collector
    profiles: [gateway]
    ports: *otlp-ports
    environment:
      <<: *token
      WITNESS_ENDPOINT: http://witness:4319
      BACKEND_ENDPOINT: # taken from your shell
    volumes: ["gateway:/storage"]

  # One broker shows the wiring. It has no replication, TLS or authentication.
  kafka:
    profiles: [kafka]
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_NUM_PARTITIONS: 12
      KAFKA_MESSAGE_MAX_BYTES: 41943040
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]

  producer:
    <<: *collector
    profiles: [kafka]
    command: [--config, /etc/otelcol/kafka-producer.yaml]
    ports: *otlp-ports
    environment: { KAFKA_BROKERS: "kafka:9092", KAFKA_CREATE_TOPIC: "true" }
    volumes: ["producer:/storage"]

  consumer:
    <<: *consumer
    environment: { <<: *token, KAFKA_BROKERS: "kafka:9092", WITNESS_ENDPOINT: "http://witness:4319" }

  consumer-2:
    <<: *consumer
    environment: { <<: *token, KAFKA_BROKERS: "kafka:9092", WITNESS_ENDPOINT: "http://witness-2:4319" }

  witness-2:
    <<: *witness
    profiles: [kafka]
    volumes: ["home-2:/data"]

  # Tails the journals of `witness`. It mounts neither the keys nor the vault.
  logs:
    <<: *collector
    profiles: [logs]
    command: [--config, /etc/otelcol/journal-logs.yaml, --feature-gates=stanza.synchronousLogEmitter]
    depends_on: [witness]
    environment:
      OTEL_WITNESS_HOME: /data
      LOGS_ENDPOINT: # taken from your shell
    volumes:
      - logs:/storage
      - { type: volume, source: home, target: /data/journals, read_only: true, volume: { subpath: journals } }

volumes:
  home:
  home-2:
  gateway:
  producer:
  kafka:
  logs:
