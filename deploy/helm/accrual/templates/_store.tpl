{{/* Buckets. `--reuse-values` may bring values that lack all of their keys. */}}

{{/* Whether the run reads from a bucket. Takes the root, and empty text means no. */}}
{{- define "accrual.readsBucket" -}}
{{- if or .Values.data.url (list .Values.job .Values.set | toJson | contains "s3://") }}true{{ end }}
{{- end }}

{{/* The variables of a Pod that uses a bucket, as JSON. Takes the root. */}}
{{- define "accrual.storeEnv" -}}
{{- $store := .Values.objectStore | default dict }}
{{- $env := dict }}
{{- if include "accrual.readsBucket" . }}
  {{- $_ := set $env "ACCRUAL_OBJECT_CACHE_SIZE" ($store.cacheSize | default "8Gi") }}
{{- end }}
{{- range $name, $value := dict "AWS_ENDPOINT_URL" $store.endpoint "AWS_REGION" $store.region }}
  {{- if $value }}
    {{- $_ := set $env $name $value }}
  {{- end }}
{{- end }}
{{- with $secret := $store.existingSecret }}
  {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
    {{- $_ := set $env . (dict "secretKeyRef" (dict "name" $secret "key" .)) }}
  {{- end }}
  {{- $_ := set $env "AWS_SESSION_TOKEN" (dict "secretKeyRef" (dict "name" $secret "key" "AWS_SESSION_TOKEN" "optional" true)) }}
  {{- /* Where that service is closed to Pods, each start would wait for it. */}}
  {{- $_ := set $env "AWS_EC2_METADATA_DISABLED" "true" }}
{{- end }}
{{- toJson $env }}
{{- end }}

{{/* No message repeats an address, which may hold credentials. */}}
{{- define "accrual.storeChecks" -}}
{{- $values := .Values }}
{{- range $key, $url := dict "data.url" $values.data.url "storage.url" $values.storage.url }}
  {{- if and $url (not (regexMatch "^s3://[^/:@]+(/|$)" $url)) }}
    {{- fail (printf "%s must be s3://BUCKET/FOLDER; credentials go into the Secret of objectStore.existingSecret" $key) }}
  {{- end }}
{{- end }}
{{- with ($values.objectStore | default dict).endpoint }}
  {{- if not (regexMatch "^https?://[^/@]+(/[^@]*)?$" .) }}
    {{- fail "objectStore.endpoint must be as in https://HOST:PORT; credentials go into the Secret of objectStore.existingSecret" }}
  {{- end }}
{{- end }}
{{- if and $values.data.url (or $values.data.claim $values.data.volume) }}
  {{- fail "data.url is set beside data.claim or data.volume; keep one" }}
{{- end }}
{{- if and $values.storage.url $values.storage.existingClaim }}
  {{- fail "storage.url and storage.existingClaim are both set; keep one" }}
{{- end }}
{{- if or $values.data.url $values.storage.url }}
  {{- range concat $values.servers.env $values.workers.env }}
    {{- if and .value (has .name (list "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN")) }}
      {{- fail (printf "%s would be in plain sight in every Job; put it into a Secret, and name that in objectStore.existingSecret" .name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $values.servers.standbys (not $values.storage.url) }}
  {{- $remedy := "set storage.url to s3://BUCKET/FOLDER, or storage.existingClaim to a ReadWriteMany claim" }}
  {{- if not $values.storage.existingClaim }}
    {{- fail (printf "a standby must share its primary's output folder; %s" $remedy) }}
  {{- end }}
  {{- /* Empty without a cluster. */}}
  {{- with (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $values.storage.existingClaim).spec }}
    {{- if not (has "ReadWriteMany" .accessModes) }}
      {{- fail (printf "two nodes cannot write to the claim %s, as a primary and its standby must; %s" $values.storage.existingClaim $remedy) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
