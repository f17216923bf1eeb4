{{- $revision := include "accrual.revision" . }}
{{- range $shard := until (int .Values.servers.count) }}
{{- range $twin := include "accrual.twins" $ | splitList " " }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-{{ $twin }}-{{ $shard }}-{{ $revision }}
  labels:
    {{- include "accrual.labels" $ | nindent 4 }}
    app.kubernetes.io/component: server
    accrual/shard: {{ quote $shard }}
spec:
  backoffLimit: {{ int $.Values.servers.retries }}
  {{- with int $.Values.timeouts.deadline }}
  activeDeadlineSeconds: {{ . }}
  {{- end }}
  {{- include "accrual.serverSpec" (dict "root" $ "shard" $shard "twin" $twin "revision" $revision) | nindent 2 }}
{{- end }}
{{- end }}
