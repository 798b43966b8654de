# Built with deploy/Dockerfile.
image: ""
# The secrets for a private registry, such as [{name: registry}].
imagePullSecrets: []

# Every pod runs under this account.
serviceAccount:
  # Empty: the release's name if the chart creates the account, and otherwise the namespace's default account.
  name: ""
  create: false
  # For an account that the chart creates, such as the role of a cloud's workload identity.
  annotations: {}
  # handfast never calls Kubernetes, so a pod gets the account's token only if you ask for it.
  automount: false

nats:
  url: tls://nats:4222
  namespace: handfast
  # Each node's monitoring URL, such as http://nats-0.nats-headless:8222, by which a process sees that the node syncs.
  monitors: []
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
    # The agents, joins and flows whose backlogs count. docs/deploying.md has every key.
    #   legal: proposal.generated                   # It subscribes to this type, and may be called too.
    #   sanctions: {}                               # It is only called, or runs on a schedule.
    #   reserve: {input: claim.filed, line: true}   # It has ordered_by or fair_by.
    #   renewal: {kind: join, input: proposal.generated, waitsFor: [discount.approved]}
    #   triage: {kind: flow, input: claim.submitted}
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
  # An age, or a list that also has ages by the type of a run's first event, such as [90d, page.viewed=7d].
  olderThan: 90d
