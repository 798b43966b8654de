{{/* Each takes a dict of root, part (service, gateway or prune) and that part's values. */}}

{{- define "handfast.name" -}}
{{ printf "%s-%s" (.root.Release.Name | trunc 44 | trimSuffix "-") .part }}
{{- end }}

{{- define "handfast.labels" -}}
app.kubernetes.io/name: handfast
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{- define "handfast.account" -}}
{{- with .root.Values.serviceAccount }}{{ .name | default (ternary $.root.Release.Name "" .create) }}{{ end }}
{{- end }}

{{- define "handfast.pod" -}}
automountServiceAccountToken: {{ (.root.Values.serviceAccount).automount | default false }}
{{- with include "handfast.account" . }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - {{ ternary (dict "name" .) . (kindIs "string" .) | toJson }}
  {{- end }}
{{- end }}
{{- /* A service named handfast-... would add variables that look like settings. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with .root.Values.nats.caSecret }}
  - {name: ca, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
  {{- end }}
  {{- with .values.tokensSecret }}
  - {name: tokens, secret: {secretName: {{ quote . }}}}
  {{- end }}
{{- end }}

{{- define "handfast.container" -}}
name: {{ .part }}
image: {{ required "set image to one built with deploy/Dockerfile" .root.Values.image | quote }}
resources: {{ toJson .root.Values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if .root.Values.nats.caSecret }}
  - {name: ca, mountPath: /etc/handfast/ca, readOnly: true}
  {{- end }}
  {{- if .values.tokensSecret }}
  - {name: tokens, mountPath: /etc/handfast/tokens, readOnly: true}
  {{- end }}
envFrom:
  - secretRef: {name: {{ required (printf "set %s.secret to a secret with its NATS user and password" .part) .values.secret | quote }}}
env:
  - {name: HANDFAST_URL, value: {{ quote .root.Values.nats.url }}}
  - {name: HANDFAST_NAMESPACE, value: {{ quote .root.Values.nats.namespace }}}
  {{- with .root.Values.nats.monitors }}
  - {name: HANDFAST_MONITOR, value: {{ join "," . | quote }}}
  {{- end }}
  {{- if .root.Values.nats.caSecret }}
  - {name: HANDFAST_TLS_CA, value: /etc/handfast/ca/ca.crt}
  {{- end }}
  {{- range $name, $value := .root.Values.env }}
  - {name: {{ quote $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
  {{- end }}
{{- end }}

{{- define "handfast.probes" -}}
startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 3, periodSeconds: 5}
{{- end }}

{{- define "handfast.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "handfast.name" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "handfast.labels" . | nindent 6 }}
{{- end }}

{{- define "handfast.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "handfast.name" . }}
  labels: {{- include "handfast.labels" . | nindent 4 }}
spec:
  {{- if not (.values.scaling).enabled }}
  replicas: {{ .values.replicas }}
  {{- end }}
  {{- /* A replica that the gate refuses never becomes ready, and so the old ones stay. */}}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "handfast.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "handfast.labels" . | nindent 8 }}
    spec:
      {{- include "handfast.pod" . | nindent 6 }}
{{- end }}
