# The text of the job file: --set-file job=job.yaml. A PyTorch script needs none.
job: ""
# Changes to its keys, each as KEY=VALUE.
set: []

images:
  cpu: accrual:cpu
  cuda: accrual:cuda
  pullPolicy: IfNotPresent
  pullSecrets: []

# What workers mount, read-only, as the job's data.root: a claim's name, or any source of a volume.
data:
  claim: ""
  volume: {}
  subPath: ""
  mountPath: /data
  # Or s3://BUCKET/FOLDER, which needs no volume.
  url: ""

# The output folder with the checkpoints. Without existingClaim or url, each server gets a claim.
storage:
  size: 10Gi
  # Empty is the cluster's default.
  className: ""
  # All servers share one folder of this claim: subPath, or else the release's name.
  existingClaim: ""
  subPath: ""
  # Or s3://BUCKET/FOLDER, which needs no volume.
  url: ""

# For s3:// paths, here or in the job.
objectStore:
  # Empty is Amazon S3.
  endpoint: ""
  region: ""
  # One with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. A service account's role needs none.
  existingSecret: ""
  # Of each Pod's cache of objects, on its node's disk.
  cacheSize: 8Gi

servers:
  count: 1
  # 1 gives each shard a second server. That takes storage.url, or a ReadWriteMany existingClaim.
  standbys: 0
  # With false, a shard's two servers share a node if no other has room.
  separateNodes: true
  # Empty is images.cpu.
  image: ""
  env: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # Crashes of each server. Evictions and deletions do not count.
  retries: 6
  # Must fit a checkpoint.
  gracePeriodSeconds: 120
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}

workers:
  # Can be changed while the job runs.
  replicas: 2
  # For each worker; 0 computes on the CPU.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # true gives each of those GPUs a Pod of its own, and false gives one Pod all of them. auto is true
  # for `model: external`, and for MIG instances and shared GPUs.
  podPerGpu: auto
  # Empty is images.cuda, or images.cpu without GPUs.
  image: ""
  # The address and the credentials are in ACCRUAL_* variables.
  command: [accrual, worker]
  env: []
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # The size of /dev/shm, which NCCL uses. It counts as the Pod's memory.
  sharedMemory: 1Gi
  # Crashes of each worker. Evictions and deletions do not count, and finding no server is final.
  retries: 3
  gracePeriodSeconds: 20
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
    - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}
  # No fsGroup, which would change the owner of every file of the data.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    seccompProfile: {type: RuntimeDefault}

# Of every container.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# In seconds.
timeouts:
  # Workers and shards wait this long for a server. Kubernetes may take 600 to replace one.
  connect: 900
  # The job fails after this long with no worker.
  noWorkers: 3600
  # After the end, shard 0 stays this long to tell late workers the outcome.
  linger: 30
  # A server that does not answer its probe for this long is replaced.
  unresponsive: 300
  # A server waits this long for a bucket that is down.
  store: 3600
  # A primary holds a drain up for this long while it has no standby.
  drain: 900
  # The limit of the whole run, also for Pods that never start; 0 is none.
  deadline: 0

security:
  # Certificates from the Secret. Without them the token encrypts, and without both nothing does.
  tls: true
  token: true
  # In place of the chart's own Secret: one with the keys token, ca.crt, tls.crt and tls.key.
  existingSecret: ""
  # The name in that Secret's certificate.
  serverName: accrual-server

# Beyond the release's own Pods, the peers (as in a NetworkPolicy's `from`) that may reach servers.
networkPolicy:
  enabled: true
  workersFrom: []
  monitorFrom: []

# For the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

# An idle Pod that mounts the output folder, to copy files from.
reader:
  enabled: false

# text or json
logFormat: text
