{{- with .Values.serviceAccount }}
{{- if .create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "handfast.account" (dict "root" $) | quote }}
  annotations: {{ toJson (.annotations | default dict) }}
{{- else if .annotations }}
{{- fail "serviceAccount.annotations are for an account that the chart creates. Set serviceAccount.create" }}
{{- end }}
{{- end }}
