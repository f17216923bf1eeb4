{{- if and .Values.reader.enabled (not .Values.storage.url) }}
{{- $role := dict "root" . "role" .Values.servers -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-reader
  labels:
    {{- include "accrual.labels" . | nindent 4 }}
    app.kubernetes.io/component: reader
spec:
  # As process 1, sleep ignores SIGTERM.
  terminationGracePeriodSeconds: 1
  {{- include "accrual.podSettings" $role | nindent 2 }}
  containers:
    - name: reader
      image: {{ .Values.servers.image | default .Values.images.cpu | quote }}
      {{- include "accrual.containerSettings" . | nindent 6 }}
      command: [sleep, infinity]
      resources:
        requests: {cpu: 10m, memory: 32Mi}
      volumeMounts:
        - name: out
          mountPath: /out
          {{- with include "accrual.outFolder" . }}
          subPath: {{ quote . }}
          {{- end }}
          readOnly: true
  volumes:
    - name: out
      persistentVolumeClaim: {claimName: {{ include "accrual.claimName" (dict "root" . "shard" 0) | quote }}}
{{- end }}
