{{- with .Values.gateway }}{{ if .enabled }}
{{- $it := dict "root" $ "part" "gateway" "values" . }}
{{ include "handfast.deployment" $it }}
      containers:
        - args: [gateway, --host, 0.0.0.0, --port, "8080"]
          ports: [{name: http, containerPort: 8080}]
          {{- include "handfast.probes" $it | nindent 10 }}
          {{- include "handfast.container" $it | nindent 10 }}
            # Named here, so that a pod without it does not start and print a token of its own to its log.
            - {name: HANDFAST_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote .secret }}, key: HANDFAST_TOKEN}}}
            - {name: HANDFAST_PUBLIC_URL, value: {{ quote .publicUrl }}}
            - {name: HANDFAST_TOKENS_FILE, value: /etc/handfast/tokens/handfast-tokens.json}
---
{{ include "handfast.budget" $it }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "handfast.name" $it }}
spec:
  selector: {{- include "handfast.labels" $it | nindent 4 }}
  ports: [{name: http, port: 80, targetPort: http}]
{{- end }}{{ end }}
