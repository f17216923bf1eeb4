# Written by scripts/manifests.sh from the Helm chart.
apiVersion: batch/v1
kind: Job
metadata:
  name: accrual-server-0-a2d43796
  labels:
    app.kubernetes.io/name: accrual
    app.kubernetes.io/instance: "accrual"
    app.kubernetes.io/component: server
    accrual/shard: "0"
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: server, operator: In, values: [75, 143]}
      - action: FailJob
        onExitCodes: {containerName: server, operator: In, values: [1, 2]}
  template:
    metadata:
      labels:
        accrual/revision: a2d43796
        accrual/shard: "0"
        app.kubernetes.io/component: server
        app.kubernetes.io/instance: accrual
        app.kubernetes.io/name: accrual
    spec:
      hostname: server-0
      subdomain: "accrual"
      terminationGracePeriodSeconds: 120
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: "accrual:cpu"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          command: [accrual, server, /etc/accrual/job/job.yaml]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: ACCRUAL_CONNECT_TIMEOUT
              value: "900"
            - name: ACCRUAL_LINGER
              value: "30"
            - name: ACCRUAL_LISTEN
              value: "[::]:7070"
            - name: ACCRUAL_LOCK_TIMEOUT
              value: "180"
            - name: ACCRUAL_LOG_FORMAT
              value: "text"
            - name: ACCRUAL_MONITOR
              value: "[::]:8080"
            - name: ACCRUAL_OUT
              value: "/out"
            - name: ACCRUAL_PEERS
              value: "server-0.accrual.$(POD_NAMESPACE).svc:7070"
            - name: ACCRUAL_SHARD
              value: "0"
            - name: ACCRUAL_TLS_CA
              value: "/etc/accrual/credentials/ca.crt"
            - name: ACCRUAL_TLS_CERT
              value: "/etc/accrual/credentials/tls.crt"
            - name: ACCRUAL_TLS_KEY
              value: "/etc/accrual/credentials/tls.key"
            - name: ACCRUAL_TLS_SERVER_NAME
              value: "accrual-server"
            - name: ACCRUAL_TOKEN_FILE
              value: "/etc/accrual/credentials/token"
            - name: ACCRUAL_WORKER_TIMEOUT
              value: "3600"
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: monitor, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 6
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 10
            timeoutSeconds: 6
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 10
            timeoutSeconds: 6
            failureThreshold: 30
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          volumeMounts:
            - {name: job, mountPath: /etc/accrual/job, readOnly: true}
            - {name: out, mountPath: /out}
            - {name: tmp, mountPath: /tmp}
            - {name: credentials, mountPath: /etc/accrual/credentials, readOnly: true}
      volumes:
        - name: job
          configMap: {name: accrual-job}
        - name: out
          persistentVolumeClaim: {claimName: "accrual-server-0"}
        - name: tmp
          emptyDir: {}
        - name: credentials
          secret:
            secretName: "accrual-credentials"
            items:
              - {key: token, path: token}
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}

