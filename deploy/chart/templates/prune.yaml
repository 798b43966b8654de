{{- with .Values.prune }}{{ if .enabled }}
{{- $it := dict "root" $ "part" "prune" "values" . }}
{{- if or (not .olderThan) (kindIs "map" .olderThan) }}
{{- fail "set prune.olderThan to an age or a list of them, such as [90d, page.viewed=7d]" }}
{{- end }}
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
            - args:
                - prune
                {{- range ternary .olderThan (list .olderThan) (kindIs "slice" .olderThan) }}
                - --older-than
                - {{ quote . }}
                {{- end }}
              {{- include "handfast.container" $it | nindent 14 }}
{{- end }}{{ end }}
