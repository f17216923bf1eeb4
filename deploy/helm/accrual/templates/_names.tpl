{{- define "accrual.labels" -}}
app.kubernetes.io/name: accrual
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/*
A Job's Pod template cannot be changed, so this hash is in each Job's name, and an upgrade replaces
the Job. All Jobs share it: new servers are of no use beside workers that have ended, nor the reverse.
*/}}
{{- define "accrual.revision" -}}
{{- $server := include "accrual.serverSpec" (dict "root" . "shard" 0 "twin" "server" "revision" "") }}
{{- $workers := include "accrual.workerSpec" (dict "root" . "revision" "") }}
{{- list .Values.job $server $workers | toJson | sha256sum | trunc 8 }}
{{- end }}

{{/* Takes root, shard and twin. The kubelet fills the namespace in, so plain manifests fit any. */}}
{{- define "accrual.address" -}}
{{ .twin }}-{{ .shard }}.{{ .root.Release.Name }}.$(POD_NAMESPACE).svc:7070
{{- end }}

{{- define "accrual.secretName" -}}
{{ .Values.security.existingSecret | default (printf "%s-credentials" .Release.Name) }}
{{- end }}

{{/* Takes root and shard. */}}
{{- define "accrual.claimName" -}}
{{ .root.Values.storage.existingClaim | default (printf "%s-server-%d" .root.Release.Name .shard) }}
{{- end }}

{{/* The text of the job file. Without one, the workers' script brings the job. */}}
{{- define "accrual.job" -}}
{{- if trim .Values.job }}{{ .Values.job }}{{ else }}model: external{{ end }}
{{- end }}
