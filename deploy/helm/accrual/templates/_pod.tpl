{{/* What Pods have in common. `role` is the values under `servers` or `workers`. */}}

{{/* Takes root, role and labels. */}}
{{- define "accrual.podMetadata" -}}
labels:
  {{- merge .labels (include "accrual.labels" .root | fromYaml) .role.podLabels | toYaml | nindent 2 }}
{{- with .role.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes root and role. */}}
{{- define "accrual.podSettings" -}}
restartPolicy: Never
automountServiceAccountToken: false
{{- /* A Service named accrual-something would set ACCRUAL_* variables. */}}
enableServiceLinks: false
securityContext:
  {{- toYaml .role.podSecurityContext | nindent 2 }}
{{- with .root.Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "serviceAccountName" "priorityClassName" "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
{{- with get $.role $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "accrual.containerSettings" -}}
imagePullPolicy: {{ .Values.images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}

{{/*
Takes root, role and own, a dict of the role's variables, in which a dict is a valueFrom. The user's
replace the chart's.
*/}}
{{- define "accrual.env" -}}
{{- $values := .root.Values }}
{{- $env := merge .own (dict
  "ACCRUAL_CONNECT_TIMEOUT" (int $values.timeouts.connect)
  "ACCRUAL_LOG_FORMAT" $values.logFormat) }}
{{- if $values.security.token }}
  {{- $_ := set $env "ACCRUAL_TOKEN_FILE" "/etc/accrual/credentials/token" }}
{{- else }}
  {{- $_ := set $env "ACCRUAL_INSECURE" "true" }}
{{- end }}
{{- if $values.security.tls }}
  {{- $_ := set $env "ACCRUAL_TLS_CA" "/etc/accrual/credentials/ca.crt" }}
  {{- $_ := set $env "ACCRUAL_TLS_SERVER_NAME" $values.security.serverName }}
{{- end }}
{{- $given := dict }}
{{- range .role.env }}
  {{- $_ := set $given .name true }}
{{- end }}
{{- range $name, $field := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" }}
{{- if hasKey $given $name }}
  {{- fail (printf "the chart sets %s itself; remove it from env" $name) }}
{{- end }}
- name: {{ $name }}
  valueFrom: {fieldRef: {fieldPath: {{ $field }}}}
{{- end }}
{{- range $name, $value := $env }}
{{- if not (hasKey $given $name) }}
- name: {{ $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value }}
  {{- else }}
  value: {{ toString $value | toJson }}
  {{- end }}
{{- end }}
{{- end }}
{{- with .role.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes root and role. */}}
{{- define "accrual.mounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if or .root.Values.security.token .root.Values.security.tls }}
- {name: credentials, mountPath: /etc/accrual/credentials, readOnly: true}
{{- end }}
{{- with .role.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes root, role and tlsFiles: those of the Secret's that this role may see. */}}
{{- define "accrual.volumes" -}}
{{- $security := .root.Values.security -}}
- name: tmp
  emptyDir: {}
{{- with concat (ternary (list "token") list $security.token) (ternary .tlsFiles list $security.tls) }}
- name: credentials
  secret:
    secretName: {{ include "accrual.secretName" $.root | quote }}
    items:
      {{- range . }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}
{{- with .role.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The run's folder within its claim; empty for the whole. */}}
{{- define "accrual.outFolder" -}}
{{- if .Values.storage.existingClaim }}{{ .Values.storage.subPath | default .Release.Name }}{{ end }}
{{- end }}

{{/*
Rules of a podFailurePolicy. Takes the container's name, since a cluster may inject others. 75 is
Accrual's answer to SIGTERM, and 143 a shell's.
*/}}
{{- define "accrual.ignoreInterruptions" -}}
- action: Ignore
  onPodConditions: [{type: DisruptionTarget, status: "True"}]
- action: Ignore
  onExitCodes: {containerName: {{ . }}, operator: In, values: [75, 143]}
{{- end }}
