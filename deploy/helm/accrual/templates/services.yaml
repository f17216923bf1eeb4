{{- $revision := include "accrual.revision" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "accrual.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "accrual.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
    # Keeps new Pods from dialling a server of another job that is still writing its checkpoint.
    accrual/revision: {{ quote $revision }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
{{- range $twin := include "accrual.twins" . | splitList " " }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}{{ if eq $twin "standby" }}-standby{{ end }}-monitor
  labels:
    {{- include "accrual.labels" $ | nindent 4 }}
spec:
  {{- if $.Values.servers.standbys }}
  # Readiness is for drains, and says nothing about the page.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "accrual.labels" $ | nindent 4 }}
    accrual/shard: "0"
    {{- if $.Values.servers.standbys }}
    accrual/twin: {{ $twin }}
    {{- end }}
  ports:
    - {name: monitor, port: 8080, targetPort: monitor}
{{- end }}
