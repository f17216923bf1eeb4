{{- if not (or .Values.storage.existingClaim .Values.storage.url) }}
{{- range $shard := until (int .Values.servers.count) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "accrual.claimName" (dict "root" $ "shard" $shard) }}
  labels:
    {{- include "accrual.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $.Values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $.Values.storage.size }}}
{{- end }}
{{- end }}
