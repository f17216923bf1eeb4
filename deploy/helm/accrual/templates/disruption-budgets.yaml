{{- if .Values.servers.standbys }}
{{- range $shard := until (int .Values.servers.count) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-server-{{ $shard }}
  labels:
    {{- include "accrual.labels" $ | nindent 4 }}
spec:
  # A standby is ready only once it has caught up.
  minAvailable: 1
  # Lets a primary go that has waited for a standby in vain, and is therefore not ready.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "accrual.shardLabels" (dict "root" $ "shard" $shard) | nindent 6 }}
{{- end }}
{{- end }}
