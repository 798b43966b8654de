# Three NATS nodes, the demo's teams, the gateway and a collector. Run `python prepare.py` first.
name: handfast

x-nats: &nats
  image: nats:2.15.1-alpine
  command: ["-c", "/etc/nats/nats.conf"]
  restart: unless-stopped
  configs:
    - {source: nats, target: /etc/nats/nats.conf}
    - {source: users, target: /etc/nats/users.conf}
  healthcheck:
    test: ["CMD", "wget", "-q", "-O", "-", "http://127.0.0.1:8222/healthz"]
    interval: 2s
    retries: 30

x-node: &node
  # The three volumes share Docker's disk, which needs four times this much free space.
  # Without a limit, each node would count on three quarters of that disk.
  STORE_LIMIT: "${STORE_LIMIT:-4GB}"
  SALES_PASSWORD: "${SALES_PASSWORD:?run prepare.py first}"
  FINANCE_PASSWORD: "${FINANCE_PASSWORD:?run prepare.py first}"
  LEGAL_PASSWORD: "${LEGAL_PASSWORD:?run prepare.py first}"
  SUPPORT_PASSWORD: "${SUPPORT_PASSWORD:?run prepare.py first}"
  RENEWALS_PASSWORD: "${RENEWALS_PASSWORD:?run prepare.py first}"
  GATEWAY_PASSWORD: "${GATEWAY_PASSWORD:?run prepare.py first}"
  ADMIN_PASSWORD: "${ADMIN_PASSWORD:?run prepare.py first}"
  ROUTE_PASSWORD: "${ROUTE_PASSWORD:?run prepare.py first}"
  ROUTE_1: '"nats://route:${ROUTE_PASSWORD}@nats-1:6222"'
  ROUTE_2: '"nats://route:${ROUTE_PASSWORD}@nats-2:6222"'
  ROUTE_3: '"nats://route:${ROUTE_PASSWORD}@nats-3:6222"'

x-mesh: &mesh
  HANDFAST_URL: nats://nats-1:4222,nats://nats-2:4222,nats://nats-3:4222
  HANDFAST_MONITOR: http://nats-1:8222,http://nats-2:8222,http://nats-3:8222
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318

x-service: &service
  image: handfast-demo
  pull_policy: never
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 35s
  depends_on:
    streams: {condition: service_completed_successfully}

services:
  nats-1:
    <<: *nats
    environment: {<<: *node, NODE: nats-1}
    volumes: ["nats-1:/data"]
  nats-2:
    <<: *nats
    environment: {<<: *node, NODE: nats-2}
    volumes: ["nats-2:/data"]
  nats-3:
    <<: *nats
    environment: {<<: *node, NODE: nats-3}
    volumes: ["nats-3:/data"]

  streams:
    image: handfast-demo
    pull_policy: build
    build: {context: ../.., dockerfile: deploy/Dockerfile, args: {EXTRAS: "[a2a,mcp,oidc]"}}
    command: [admin, streams, --replicas, "3", --max-size, "${MESH_SIZE:-1GB}"]
    environment: {<<: *mesh, HANDFAST_NATS_USER: admin, HANDFAST_NATS_PASSWORD: "${ADMIN_PASSWORD}"}
    depends_on:
      nats-1: {condition: service_healthy}
      nats-2: {condition: service_healthy}
      nats-3: {condition: service_healthy}

  sales:
    <<: *service
    command: [serve, handfast.demo.sales.agents]
    environment: {<<: *mesh, HANDFAST_NATS_USER: sales, HANDFAST_NATS_PASSWORD: "${SALES_PASSWORD}"}
  finance:
    <<: *service
    command: [serve, handfast.demo.finance.agents]
    environment: {<<: *mesh, HANDFAST_NATS_USER: finance, HANDFAST_NATS_PASSWORD: "${FINANCE_PASSWORD}"}
  legal:
    <<: *service
    command: [serve, handfast.demo.legal.agents]
    environment: {<<: *mesh, HANDFAST_NATS_USER: legal, HANDFAST_NATS_PASSWORD: "${LEGAL_PASSWORD}"}
  support:
    <<: *service
    command: [serve, handfast.demo.support.agents]
    environment: {<<: *mesh, HANDFAST_NATS_USER: support, HANDFAST_NATS_PASSWORD: "${SUPPORT_PASSWORD}"}
  renewals:
    <<: *service
    command: [serve, handfast.demo.renewals.agents]
    environment: {<<: *mesh, HANDFAST_NATS_USER: renewals, HANDFAST_NATS_PASSWORD: "${RENEWALS_PASSWORD}"}

  gateway:
    <<: *service
    command: [gateway, --host, 0.0.0.0]
    ports: ["127.0.0.1:8080:8080"]
    environment:
      <<: *mesh
      HANDFAST_NATS_USER: gateway
      HANDFAST_NATS_PASSWORD: "${GATEWAY_PASSWORD}"
      HANDFAST_TOKEN: "${HANDFAST_TOKEN:?run prepare.py first}"

  collector:
    image: otel/opentelemetry-collector:0.140.0
    restart: unless-stopped
    configs:
      - {source: collector, target: /etc/otelcol/config.yaml}

configs:
  nats: {file: ./nats.conf}
  users: {file: ./users.conf}
  collector: {file: ./collector.yaml}

volumes: {nats-1: {}, nats-2: {}, nats-3: {}}
