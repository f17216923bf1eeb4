{{/* The part of a server's Job that cannot be changed. Takes root, shard and revision. */}}
{{- define "accrual.serverSpec" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $servers := $values.servers }}
{{- $role := dict "root" $root "role" $servers }}
{{- $peers := list }}
{{- range until (int $servers.count) }}
  {{- $peers = append $peers (include "accrual.address" (dict "root" $root "shard" .)) }}
{{- end }}
{{- /* After an upgrade, the old Pod holds the folder until its checkpoint is written. */}}
{{- $lockTimeout := add $servers.gracePeriodSeconds 60 }}
{{- /* Not a subPath, which the kubelet would create as root's. */}}
{{- $out := printf "/out/%s" (include "accrual.outFolder" $root) | trimSuffix "/" | replace "$" "$$" }}
{{- $env := dict
  "ACCRUAL_SHARD" .shard
  "ACCRUAL_PEERS" (join "," $peers)
  "ACCRUAL_LISTEN" "[::]:7070"
  "ACCRUAL_MONITOR" "[::]:8080"
  "ACCRUAL_OUT" $out
  "ACCRUAL_LOCK_TIMEOUT" $lockTimeout
  "ACCRUAL_WORKER_TIMEOUT" (int $values.timeouts.noWorkers)
  "ACCRUAL_LINGER" (int $values.timeouts.linger) }}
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
  "accrual/revision" .revision -}}
podFailurePolicy:
  rules:
    {{- include "accrual.ignoreInterruptions" "server" | nindent 4 }}
    {{- /* The job has failed, or its input is bad: a retry would end the same way. */}}
    - action: FailJob
      onExitCodes: {containerName: server, operator: In, values: [1, 2]}
template:
  metadata:
    {{- include "accrual.podMetadata" (merge (dict "labels" $labels) $role) | nindent 4 }}
  spec:
    hostname: server-{{ .shard }}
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
          httpGet: {path: /healthz, port: monitor}
          periodSeconds: 10
          timeoutSeconds: 6
        livenessProbe:
          httpGet: {path: /healthz, port: monitor}
          periodSeconds: 10
          timeoutSeconds: 6
          failureThreshold: {{ div (add $values.timeouts.unresponsive 9) 10 }}
        resources:
          {{- toYaml $servers.resources | nindent 10 }}
        volumeMounts:
          - {name: job, mountPath: /etc/accrual/job, readOnly: true}
          - {name: out, mountPath: /out}
          {{- include "accrual.mounts" $role | nindent 10 }}
    volumes:
      - name: job
        configMap: {name: {{ $root.Release.Name }}-job}
      - name: out
        persistentVolumeClaim: {claimName: {{ include "accrual.claimName" . | quote }}}
      {{- include "accrual.volumes" (merge (dict "tlsFiles" (list "ca.crt" "tls.crt" "tls.key")) $role) | nindent 6 }}
{{- end }}
