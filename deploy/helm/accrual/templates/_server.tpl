{{/* The part of a server's Job that cannot be changed. Takes root, shard, twin and revision. */}}
{{- define "accrual.serverSpec" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $servers := $values.servers }}
{{- $role := dict "root" $root "role" $servers }}
{{- $bucket := $values.storage.url }}
{{- $peers := list }}
{{- range until (int $servers.count) }}
  {{- $peers = append $peers (include "accrual.address" (dict "root" $root "shard" . "twin" "server")) }}
{{- end }}
{{- /* After an upgrade, the old Pod holds the folder until its checkpoint is written. */}}
{{- $lockTimeout := add $servers.gracePeriodSeconds 60 }}
{{- /* Not a subPath, which the kubelet would create as root's. */}}
{{- $out := printf "/out/%s" (include "accrual.outFolder" $root) | trimSuffix "/" }}
{{- $env := dict
  "ACCRUAL_SHARD" .shard
  "ACCRUAL_PEERS" (join "," $peers)
  "ACCRUAL_LISTEN" "[::]:7070"
  "ACCRUAL_MONITOR" "[::]:8080"
  "ACCRUAL_OUT" ($bucket | default $out | replace "$" "$$")
  "ACCRUAL_LOCK_TIMEOUT" $lockTimeout
  "ACCRUAL_WORKER_TIMEOUT" (int $values.timeouts.noWorkers)
  "ACCRUAL_LINGER" (int $values.timeouts.linger) }}
{{- if or $bucket (include "accrual.readsBucket" $root) }}
  {{- $env = merge $env (include "accrual.storeEnv" $root | fromJson) }}
{{- end }}
{{- if $bucket }}
  {{- $_ := set $env "ACCRUAL_STAGING" "/tmp/staging" }}
  {{- $_ := set $env "ACCRUAL_STORE_TIMEOUT" ($values.timeouts.store | default 3600 | int) }}
{{- end }}
{{- if eq .twin "standby" }}
  {{- $_ := set $env "ACCRUAL_STANDBY_FOR" (index $peers .shard) }}
  {{- $_ := set $env "ACCRUAL_ADVERTISE" (include "accrual.address" .) }}
{{- end }}
{{- with $values.set }}
  {{- /* The kubelet would expand $(NAME). */}}
  {{- $_ := set $env "ACCRUAL_SET" (join "\n" . | replace "$" "$$") }}
{{- end }}
{{- if $values.security.tls }}
  {{- $_ := set $env "ACCRUAL_TLS_CERT" "/etc/accrual/credentials/tls.crt" }}
  {{- $_ := set $env "ACCRUAL_TLS_KEY" "/etc/accrual/credentials/tls.key" }}
{{- end }}
{{- $labels := dict
  "app.kubernetes.io/component" "server"
  "accrual/shard" (toString .shard)
  "accrual/revision" .revision }}
{{- if $servers.standbys }}
  {{- $_ := set $labels "accrual/twin" .twin }}
  {{- $_ := set $role "role" (set (deepCopy $servers) "affinity" (include "accrual.twinAffinity" . | fromJson)) }}
{{- end -}}
podFailurePolicy:
  rules:
    {{- include "accrual.ignoreInterruptions" "server" | nindent 4 }}
    {{- if or $bucket $servers.standbys }}
    {{- /* Another server has taken its shard over. */}}
    - action: Ignore
      onExitCodes: {containerName: server, operator: In, values: [64]}
    {{- end }}
    {{- if $bucket }}
    {{- /* Its results have gone with the Pod, and the workers have left. */}}
    - action: FailJob
      onExitCodes: {containerName: server, operator: In, values: [74]}
    {{- end }}
    {{- /* The job has failed, or its input is bad: a retry would end the same way. */}}
    - action: FailJob
      onExitCodes: {containerName: server, operator: In, values: [1, 2]}
template:
  metadata:
    {{- include "accrual.podMetadata" (merge (dict "labels" $labels) $role) | nindent 4 }}
  spec:
    hostname: {{ .twin }}-{{ .shard }}
    subdomain: {{ $root.Release.Name | quote }}
    terminationGracePeriodSeconds: {{ int $servers.gracePeriodSeconds }}
    {{- include "accrual.podSettings" $role | nindent 4 }}
    containers:
      - name: server
        image: {{ $servers.image | default $values.images.cpu | quote }}
        {{- include "accrual.containerSettings" $root | nindent 8 }}
        command: [accrual, server, /etc/accrual/job/job.yaml]
        env:
          {{- include "accrual.env" (merge (dict "own" $env) $role) | trim | nindent 10 }}
        ports:
          - {name: grpc, containerPort: 7070}
          - {name: monitor, containerPort: 8080}
        startupProbe:
          httpGet: {path: /healthz, port: monitor}
          periodSeconds: 2
          timeoutSeconds: 6
          failureThreshold: {{ div (add $lockTimeout $values.timeouts.unresponsive 1) 2 }}
        readinessProbe:
          {{- if $servers.standbys }}
          httpGet: {path: "/readyz?alone={{ $values.timeouts.drain | default 900 | int }}", port: monitor}
          {{- /* The disruption budget is only as current as this. */}}
          periodSeconds: 2
          failureThreshold: 1
          {{- else }}
          httpGet: {path: /healthz, port: monitor}
          periodSeconds: 10
          {{- end }}
          timeoutSeconds: 6
        livenessProbe:
          {{- /* /healthz fails during the last uploads. */}}
          httpGet: {path: {{ if $bucket }}/livez{{ else }}/healthz{{ end }}, port: monitor}
          periodSeconds: 10
          timeoutSeconds: 6
          failureThreshold: {{ div (add $values.timeouts.unresponsive 9) 10 }}
        resources:
          {{- toYaml $servers.resources | nindent 10 }}
        volumeMounts:
          - {name: job, mountPath: /etc/accrual/job, readOnly: true}
          {{- if not $bucket }}
          - {name: out, mountPath: /out}
          {{- end }}
          {{- include "accrual.mounts" $role | nindent 10 }}
    volumes:
      - name: job
        configMap: {name: {{ $root.Release.Name }}-job}
      {{- if not $bucket }}
      - name: out
        persistentVolumeClaim: {claimName: {{ include "accrual.claimName" . | quote }}}
      {{- end }}
      {{- include "accrual.volumes" (merge (dict "tlsFiles" (list "ca.crt" "tls.crt" "tls.key")) $role) | nindent 6 }}
{{- end }}
