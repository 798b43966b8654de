# For NATS's own chart: helm install nats nats/nats -f nats-values.yaml
# The secret nats-users holds users.conf, as prepare.py in compose/ writes it, and nats-passwords the variables it names.
config:
  cluster:
    enabled: true
    replicas: 3
    tls: {enabled: true, secretName: nats-tls, merge: {ca_file: /etc/nats-certs/cluster/ca.crt}}
  nats:
    tls: {enabled: true, secretName: nats-tls}
  jetstream:
    enabled: true
    fileStore:
      pvc: {size: 50Gi}
      # Keep this a fifth below the volume. If the disk fills before JetStream's limit is met, even pruning fails.
      maxSize: 40Gi
    memoryStore: {enabled: true, maxSize: 64Mi}
    merge:
      sync_interval: always
  merge:
    authorization:
      $include: ../nats-users/users.conf
container:
  merge:
    envFrom:
      - secretRef: {name: nats-passwords}
  patch:
    - {op: add, path: /volumeMounts/-, value: {name: users, mountPath: /etc/nats-users, readOnly: true}}
podTemplate:
  topologySpreadConstraints:
    kubernetes.io/hostname: {maxSkew: 1, whenUnsatisfiable: DoNotSchedule}
  patch:
    - {op: add, path: /spec/volumes/-, value: {name: users, secret: {secretName: nats-users}}}
natsBox:
  enabled: false
