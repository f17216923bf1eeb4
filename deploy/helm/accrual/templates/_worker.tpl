{{/* The part of the workers' Job that cannot be changed. Takes root and revision. */}}
{{- define "accrual.workerSpec" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $workers := $values.workers }}
{{- $program := include "accrual.workerProgram" $root | fromJson }}
{{- $role := dict "root" $root "role" (set (deepCopy $workers) "env" $program.env) }}
{{- $leaders := list }}
{{- range include "accrual.twins" $root | splitList " " }}
  {{- $leaders = append $leaders (include "accrual.address" (dict "root" $root "shard" 0 "twin" .)) }}
{{- end }}
{{- $env := dict
  "ACCRUAL_SERVER" (join "," $leaders)
  "ACCRUAL_NAME" "$(POD_NAME)"
  "ACCRUAL_JOB_OVER_CODE" 3
  "ACCRUAL_NO_SERVER_CODE" 4 }}
{{- if $workers.image }}
  {{- /* The image may not know the Pod's user, whose name PyTorch asks for. */}}
  {{- $_ := set $env "USER" "accrual" }}
{{- end }}
{{- $image := $values.images.cpu }}
{{- $resources := deepCopy $workers.resources }}
{{- with include "accrual.gpusOfPod" $root | int }}
  {{- $image = $values.images.cuda }}
  {{- $resources = merge (dict "limits" (dict $workers.gpuResource .)) $resources }}
  {{- /* Kubernetes takes a request for GPUs only if it equals the limit. */}}
  {{- if hasKey (default dict $resources.requests) $workers.gpuResource }}
    {{- $_ := set $resources.requests $workers.gpuResource . }}
  {{- end }}
  {{- /* With `auto`, a container that is shown no driver would use the CPU while it holds GPUs. */}}
  {{- $_ := set $env "ACCRUAL_DEVICE" (include "accrual.team" $root | default "cuda") }}
{{- end }}
{{- $data := $values.data.volume }}
{{- with $values.data.claim }}
  {{- $data = dict "persistentVolumeClaim" (dict "claimName" . "readOnly" true) }}
{{- end }}
{{- if $data }}
  {{- $_ := set $env "ACCRUAL_DATA_ROOT" $values.data.mountPath }}
{{- end }}
{{- with $values.data.url }}
  {{- $_ := set $env "ACCRUAL_DATA_ROOT" (replace "$" "$$" .) }}
{{- end }}
{{- /* Workers never see the output, so they get no keys for that alone. */}}
{{- if include "accrual.readsBucket" $root }}
  {{- $env = merge $env (include "accrual.storeEnv" $root | fromJson) }}
{{- end }}
{{- $labels := dict "app.kubernetes.io/component" "worker" "accrual/revision" .revision -}}
completionMode: Indexed
{{- /* By index, or else each lost spot node would double the wait for every later replacement. */}}
backoffLimitPerIndex: {{ int $workers.retries }}
{{- /* A worker exits with 0 only once the job has finished, so the rest can go. */}}
successPolicy:
  rules: [{succeededCount: 1}]
podFailurePolicy:
  rules:
    {{- include "accrual.ignoreInterruptions" "worker" | nindent 4 }}
    - action: FailJob
      onExitCodes: {containerName: worker, operator: In, values: [3]}
    {{- /* 4 found no server, and each retry would hold GPUs for as long again. 63 computes wrongly. */}}
    - action: FailIndex
      onExitCodes: {containerName: worker, operator: In, values: [4, 63]}
template:
  metadata:
    {{- include "accrual.podMetadata" (merge (dict "labels" $labels) $role) | nindent 4 }}
  spec:
    terminationGracePeriodSeconds: {{ int $workers.gracePeriodSeconds }}
    {{- /* As process 1, a program would miss a SIGTERM that comes before its handler. */}}
    shareProcessNamespace: true
    {{- include "accrual.podSettings" $role | nindent 4 }}
    containers:
      - name: worker
        image: {{ $workers.image | default $image | quote }}
        {{- include "accrual.containerSettings" $root | nindent 8 }}
        command: {{ toJson $program.command }}
        env:
          {{- include "accrual.env" (merge (dict "own" $env) $role) | trim | nindent 10 }}
        resources:
          {{- toYaml $resources | nindent 10 }}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          {{- if $data }}
          - name: data
            mountPath: {{ quote $values.data.mountPath }}
            readOnly: true
            {{- with $values.data.subPath }}
            subPath: {{ quote . }}
            {{- end }}
          {{- end }}
          {{- include "accrual.mounts" $role | nindent 10 }}
    volumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: {{ quote $workers.sharedMemory }}}
      {{- with $data }}
      - name: data
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "accrual.volumes" (merge (dict "tlsFiles" (list "ca.crt")) $role) | nindent 6 }}
{{- end }}
