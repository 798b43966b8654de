{{- with .Values.prune }}{{ if .enabled }}
{{- $it := dict "root" $ "part" "prune" "values" . }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "handfast.name" $it }}
spec:
  schedule: {{ quote .schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: {{- include "handfast.labels" $it | nindent 12 }}
        spec:
          restartPolicy: Never
          {{- include "handfast.pod" $it | nindent 10 }}
          containers:
            - args: [prune, --older-than, {{ quote .olderThan }}]
              {{- include "handfast.container" $it | nindent 14 }}
{{- end }}{{ end }}
