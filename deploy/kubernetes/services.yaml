# Written by scripts/manifests.sh from the Helm chart.
apiVersion: v1
kind: Service
metadata:
  name: "accrual"
  labels:
    app.kubernetes.io/name: accrual
    app.kubernetes.io/instance: "accrual"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: accrual
    app.kubernetes.io/instance: "accrual"
    app.kubernetes.io/component: server
    # Keeps new Pods from dialling a server of another job that is still writing its checkpoint.
    accrual/revision: "a2d43796"
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: accrual-monitor
  labels:
    app.kubernetes.io/name: accrual
    app.kubernetes.io/instance: "accrual"
spec:
  selector:
    app.kubernetes.io/name: accrual
    app.kubernetes.io/instance: "accrual"
    accrual/shard: "0"
  ports:
    - {name: monitor, port: 8080, targetPort: monitor}

