{{/* What a shard's servers are called. Either may be its primary. Takes the root. */}}
{{- define "accrual.twins" -}}
server{{ if .Values.servers.standbys }} standby{{ end }}
{{- end }}

{{/* Selects both of a shard's servers. Takes root and shard. */}}
{{- define "accrual.shardLabels" -}}
{{ include "accrual.labels" .root }}
app.kubernetes.io/component: server
accrual/shard: {{ quote .shard }}
{{- end }}

{{/* servers.affinity, with the terms that keep twins apart, as JSON. Takes root, shard and revision. */}}
{{- define "accrual.twinAffinity" -}}
{{- $servers := .root.Values.servers }}
{{- /* In an upgrade, new Pods need not wait for the nodes of the old ones. */}}
{{- $selector := dict "matchLabels" (set (include "accrual.shardLabels" . | fromYaml) "accrual/revision" .revision) }}
{{- $affinity := deepCopy $servers.affinity }}
{{- $apart := $affinity.podAntiAffinity | default dict }}
{{- range $place := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  {{- $term := dict "labelSelector" $selector "topologyKey" $place }}
  {{- $kind := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- /* `--reuse-values` may bring values that lack separateNodes. */}}
  {{- if or (hasSuffix "/zone" $place) (eq (toString $servers.separateNodes) "false") }}
    {{- $kind = "preferredDuringSchedulingIgnoredDuringExecution" }}
    {{- $term = dict "weight" 100 "podAffinityTerm" $term }}
  {{- end }}
  {{- $_ := set $apart $kind (append (get $apart $kind | default list) $term) }}
{{- end }}
{{- set $affinity "podAntiAffinity" $apart | toJson }}
{{- end }}
