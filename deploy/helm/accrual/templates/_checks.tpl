{{/* The mistakes that values.schema.json cannot see, or cannot explain. */}}
{{- define "accrual.checks" -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$" .Release.Name) }}
  {{- fail "the release's name becomes part of host names; use at most 40 lower-case letters, digits and dashes, with a letter first" }}
{{- end }}
{{- if and (not (trim .Values.job)) (eq (join " " .Values.workers.command) "accrual worker") }}
  {{- fail "there is no job; add --set-file job=job.yaml, or name a PyTorch script in workers.image and workers.command" }}
{{- end }}
{{- $job := include "accrual.job" . | fromYaml }}
{{- if hasKey $job "Error" }}
  {{- fail (printf "job is not the text of a job file; give it with --set-file, and try it with `accrual check` (%s)" $job.Error) }}
{{- end }}
{{- $hasSlots := and (kindIs "map" $job.training) (hasKey $job.training "slots") }}
{{- /* A script that brings the optimizer may bring the slots too. */}}
{{- $fromScript := and (include "accrual.external" .) (not (hasKey $job "optimizer")) }}
{{- if not (or $hasSlots $fromScript (regexMatch "(?m)^training(\\.slots)?=" (join "\n" .Values.set))) }}
  {{- fail "the job has no training.slots; set it to the most devices that the job should use" }}
{{- end }}
{{- if and (include "accrual.external" .) (eq (join " " .Values.workers.command) "accrual worker") }}
  {{- fail "the job has `model: external`; name your own program in workers.image and workers.command" }}
{{- end }}
{{- if and .Values.data.claim .Values.data.volume }}
  {{- fail "data.claim and data.volume are both set; keep one" }}
{{- end }}
{{- if and .Values.storage.subPath (not .Values.storage.existingClaim) }}
  {{- fail "storage.subPath is a folder of storage.existingClaim; set that too" }}
{{- end }}
{{- include "accrual.storeChecks" . }}
{{- range .Values.servers.env }}
  {{- if eq .name "ACCRUAL_OVERWRITE" }}
    {{- fail "with ACCRUAL_OVERWRITE, each replaced server would discard the run; delete the claims, or change storage.subPath or storage.url instead" }}
  {{- end }}
{{- end }}
{{- if and (ne .Values.security.serverName "accrual-server") (not .Values.security.existingSecret) }}
  {{- fail "security.serverName is the name in the certificate of security.existingSecret; set that too" }}
{{- end }}
{{- if and .Values.podMonitor.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.monitorFrom) }}
  {{- fail "the NetworkPolicy would keep Prometheus out; name its namespace or Pods in networkPolicy.monitorFrom" }}
{{- end }}
{{- end }}
