# Built with deploy/Dockerfile.
image: ""

nats:
  url: tls://nats:4222
  namespace: handfast
  # A secret whose ca.crt signed the servers' certificates. Empty: the system's authorities.
  caSecret: ""

# For every container, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 512Mi}

# Each part's `secret` holds HANDFAST_NATS_USER and HANDFAST_NATS_PASSWORD, and any other secret variables.
service:
  enabled: true
  secret: ""
  # Files or modules. Empty: the project's.
  targets: []
  replicas: 2
  drainSeconds: 25
  # Needs KEDA.
  scaling:
    enabled: false
    maxReplicas: 10
    backlogPerReplica: 16
    # The agents whose backlogs count, as name: input event type.
    agents: {}
    monitor: nats-headless.default.svc:8222
    account: $G

gateway:
  enabled: false
  # It also holds HANDFAST_TOKEN, which all replicas must share.
  secret: ""
  # A secret with handfast-tokens.json, for named tokens.
  tokensSecret: ""
  publicUrl: ""
  replicas: 2

prune:
  enabled: false
  # Of a user with the role admin.
  secret: ""
  schedule: "17 3 * * *"
  olderThan: 90d
