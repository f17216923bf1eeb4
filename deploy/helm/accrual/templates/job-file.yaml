{{- include "accrual.checks" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-job
  labels:
    {{- include "accrual.labels" . | nindent 4 }}
data:
  {{- dict "job.yaml" (include "accrual.job" .) | toYaml | nindent 2 }}
