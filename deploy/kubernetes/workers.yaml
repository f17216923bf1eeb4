# Written by scripts/manifests.sh from the Helm chart.
apiVersion: batch/v1
kind: Job
metadata:
  name: accrual-worker-a2d43796
  labels:
    app.kubernetes.io/name: accrual
    app.kubernetes.io/instance: "accrual"
    app.kubernetes.io/component: worker
spec:
  # To scale, change both together.
  parallelism: 2
  completions: 2
  completionMode: Indexed
  backoffLimitPerIndex: 3
  successPolicy:
    rules: [{succeededCount: 1}]
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: worker, operator: In, values: [75, 143]}
      - action: FailJob
        onExitCodes: {containerName: worker, operator: In, values: [3]}
      - action: FailIndex
        onExitCodes: {containerName: worker, operator: In, values: [4, 63]}
  template:
    metadata:
      labels:
        accrual/revision: a2d43796
        app.kubernetes.io/component: worker
        app.kubernetes.io/instance: accrual
        app.kubernetes.io/name: accrual
    spec:
      terminationGracePeriodSeconds: 20
      shareProcessNamespace: true
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      - effect: NoSchedule
        key: cloud.google.com/gke-spot
        operator: Exists
      - effect: NoSchedule
        key: kubernetes.azure.com/scalesetpriority
        operator: Exists
      containers:
        - name: worker
          image: "accrual:cuda"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          command: ["accrual","worker"]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: ACCRUAL_CONNECT_TIMEOUT
              value: "900"
            - name: ACCRUAL_DATA_ROOT
              value: "/data"
            - name: ACCRUAL_DEVICE
              value: "cuda"
            - name: ACCRUAL_JOB_OVER_CODE
              value: "3"
            - name: ACCRUAL_LOG_FORMAT
              value: "text"
            - name: ACCRUAL_NAME
              value: "$(POD_NAME)"
            - name: ACCRUAL_NO_SERVER_CODE
              value: "4"
            - name: ACCRUAL_SERVER
              value: "server-0.accrual.$(POD_NAMESPACE).svc:7070"
            - name: ACCRUAL_TLS_CA
              value: "/etc/accrual/credentials/ca.crt"
            - name: ACCRUAL_TLS_SERVER_NAME
              value: "accrual-server"
            - name: ACCRUAL_TOKEN_FILE
              value: "/etc/accrual/credentials/token"
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "1"
              memory: 2Gi
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - name: data
              mountPath: "/data"
              readOnly: true
            - {name: tmp, mountPath: /tmp}
            - {name: credentials, mountPath: /etc/accrual/credentials, readOnly: true}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: "1Gi"}
        - name: data
          persistentVolumeClaim:
            claimName: accrual-data
            readOnly: true
        - name: tmp
          emptyDir: {}
        - name: credentials
          secret:
            secretName: "accrual-credentials"
            items:
              - {key: token, path: token}
              - {key: ca.crt, path: ca.crt}

