{{- with .Values.service }}{{ if .enabled }}
{{- $it := dict "root" $ "part" "service" "values" . }}
{{ include "handfast.deployment" $it }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 10 }}
      containers:
        - args: {{ prepend .targets "serve" | toJson }}
          ports: [{name: http, containerPort: 8081}]
          {{- include "handfast.probes" $it | nindent 10 }}
          {{- include "handfast.container" $it | nindent 10 }}
            - {name: HANDFAST_DRAIN_TIMEOUT, value: {{ quote .drainSeconds }}}
            - {name: HANDFAST_HEALTH_HOST, value: 0.0.0.0}
            - {name: HANDFAST_HEALTH_PORT, value: "8081"}
---
{{ include "handfast.budget" $it }}
{{- if .scaling.enabled }}
{{- if not .scaling.agents }}{{ fail "set service.scaling.agents, such as {legal: proposal.generated}" }}{{ end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "handfast.name" $it }}
spec:
  scaleTargetRef:
    name: {{ include "handfast.name" $it }}
  # Never none: an agent's retries and time limits need a replica.
  minReplicaCount: {{ max .replicas 1 }}
  maxReplicaCount: {{ .scaling.maxReplicas }}
  triggers:
    {{- range $name, $agent := .scaling.agents }}
    {{- include "handfast.triggers" (dict "root" $ "name" $name "agent" $agent) | trim | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}{{ end }}
