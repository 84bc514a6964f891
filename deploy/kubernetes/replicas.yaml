# One replica in each pod. Callers reach the pods directly, so they need no Service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dpmesh-replicas
spec:  # with no `replicas`, applying this again leaves the count to `kubectl scale` or KEDA
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # it needs one spare GPU; without one, swap the two
  selector:
    matchLabels: &labels {app.kubernetes.io/name: dpmesh, app.kubernetes.io/component: replica}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150  # on SIGTERM, it takes no more requests and finishes the open ones
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: replica
          image: dpmesh:replica
          command: [dpctl, replica, Qwen/Qwen3-8B, --listen, "0.0.0.0:7072", --drain-timeout, "120"]
          env:
            - {name: DPCTL_SCHEDULER, value: "dpmesh-scheduler:7070,dpmesh-standby:7070"}
            - name: DPCTL_TOKEN
              valueFrom: {secretKeyRef: {name: dpmesh, key: token}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: dpmesh, key: hf-token, optional: true}}
          ports:
            - {name: grpc, containerPort: 7072}
          startupProbe: {grpc: {port: 7072}, timeoutSeconds: 5, failureThreshold: 180}  # 30 minutes to load
          readinessProbe: {grpc: {port: 7072}, timeoutSeconds: 5}
          # A replica exits by itself when its engine dies. This is for a frozen process, and it also ends
          # one that has been drained for five minutes.
          livenessProbe: {grpc: {port: 7072}, timeoutSeconds: 5, failureThreshold: 30}
          resources:
            requests: {cpu: "4", memory: 24Gi}  # add --kv-share, if you use it
            limits: {nvidia.com/gpu: 1}  # with -tp N, N
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: cache, emptyDir: {}}  # a shared volume here saves each new pod the download
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dpmesh-replicas
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: dpmesh, app.kubernetes.io/component: replica}
