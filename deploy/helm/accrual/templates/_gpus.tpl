{{/* How workers use their GPUs. Each of these takes the root, and empty text means no. */}}

{{- define "accrual.external" -}}
{{- $job := fromYaml (include "accrual.job" .) }}
{{- $inFile := or (eq (toString $job.model) "external") (and (kindIs "map" $job.model) $job.model.external) }}
{{- if or $inFile (regexMatch "(?m)^model(=external|\\.external=true)$" (join "\n" .Values.set)) }}true{{ end }}
{{- end }}

{{/*
The Python client drives one GPU, and neither MIG instances nor shares of a GPU can form a team.
`--reuse-values` may bring values that lack podPerGpu.
*/}}
{{- define "accrual.podPerGpu" -}}
{{- $workers := .Values.workers }}
{{- $choice := toString $workers.podPerGpu }}
{{- $noTeam := or (include "accrual.external" .) (regexMatch "/mig-|\\.shared$" $workers.gpuResource) }}
{{- if and (gt (int $workers.gpus) 1) (ne $choice "false") (or (eq $choice "true") $noTeam) }}true{{ end }}
{{- end }}

{{- define "accrual.gpusOfPod" -}}
{{ if include "accrual.podPerGpu" . }}1{{ else }}{{ int .Values.workers.gpus }}{{ end }}
{{- end }}

{{- define "accrual.workerPods" -}}
{{ mul (int .Values.workers.replicas) (include "accrual.podPerGpu" . | empty | ternary 1 (int .Values.workers.gpus)) }}
{{- end }}

{{/* The --device that names all of a Pod's GPUs, if it has several. */}}
{{- define "accrual.team" -}}
{{- $gpus := include "accrual.gpusOfPod" . | int }}
{{- if gt $gpus 1 }}cuda:{{ until $gpus | join "," }}{{ end }}
{{- end }}

{{/*
workers.command and workers.env, as JSON. A --device of `cuda` or `auto` would take one GPU, so it
becomes the team. `device` and `lanes` are the user's own, if any.
*/}}
{{- define "accrual.workerProgram" -}}
{{- $team := include "accrual.team" . }}
{{- $native := not (include "accrual.external" .) }}
{{- $found := dict }}
{{- $env := deepCopy .Values.workers.env }}
{{- range $env }}
  {{- if and $team (eq .name "ACCRUAL_DEVICE") (not .valueFrom) (has (default "auto" .value) (list "auto" "cuda")) }}
    {{- $_ := set . "value" $team }}
  {{- end }}
  {{- if has .name (list "ACCRUAL_DEVICE" "ACCRUAL_LANES") }}
    {{- $_ := set $found (trimPrefix "ACCRUAL_" .name | lower) (default "" .value | toString) }}
  {{- end }}
{{- end }}
{{- $command := list }}
{{- $previous := "" }}
{{- range $word := .Values.workers.command }}
  {{- if and $team $native }}
    {{- if and (eq $previous "--device") (has $word (list "auto" "cuda")) }}
      {{- $word = $team }}
    {{- end }}
    {{- /* Also within the text of `sh -c`. */}}
    {{- $word = regexReplaceAll "(^|\\s)(--device[= ]+)(?:auto|cuda)($|[\\s;])" $word (printf "${1}${2}%s${3}" $team) }}
  {{- end }}
  {{- $command = append $command $word }}
  {{- $previous = $word }}
{{- end }}
{{- range $flag := list "device" "lanes" }}
  {{- with regexFind (printf "--%s[= ]+[a-z0-9:,]+" $flag) (join " " $command) }}
    {{- $_ := set $found $flag (regexFind "[a-z0-9:,]+$" .) }}
  {{- end }}
{{- end }}
{{- merge (dict "command" $command "env" $env) $found | toJson }}
{{- end }}

{{/* What keeps a team from using all of its GPUs, one on each line. */}}
{{- define "accrual.teamWarnings" -}}
{{- $gpus := include "accrual.gpusOfPod" . | int }}
{{- $program := include "accrual.workerProgram" . | fromJson }}
{{- if gt $gpus 1 }}
{{- if not (include "accrual.external" .) }}
{{- if and $program.device (lt (splitList "," $program.device | len) $gpus) }}
WARNING: each worker holds {{ $gpus }} GPUs, but its device is {{ $program.device }}. Remove that setting, or lower workers.gpus.
{{- end }}
{{- if and (int $program.lanes) (lt (int $program.lanes) $gpus) }}
WARNING: each worker holds {{ $gpus }} GPUs, but has {{ $program.lanes }} lane(s). Give it at least one for each GPU.
{{- end }}
{{- end }}
{{- $size := .Values.workers.sharedMemory }}
{{- $units := dict "k" 1e3 "Ki" 1024 "M" 1e6 "Mi" 1048576 }}
{{- $unit := get $units (regexFind "[A-Za-z]+" $size) | default 1e9 }}
{{- if le (mulf (regexFind "[0-9.]+" $size) $unit) 67108864.0 }}
WARNING: {{ $size }} of /dev/shm is too little for NCCL between a worker's GPUs. Raise workers.sharedMemory to 1Gi.
{{- end }}
{{- end }}
{{- end }}
