{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- merge (include "accrual.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "accrual.labels" . | nindent 6 }}
      app.kubernetes.io/component: server
  podTargetLabels: [app.kubernetes.io/instance, accrual/shard{{ if .Values.servers.standbys }}, accrual/twin{{ end }}]
  podMetricsEndpoints:
    - {port: monitor, path: /metrics, interval: {{ quote .Values.podMonitor.interval }}}
{{- end }}
