# Shims for callers that have no sidecar, and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: dpmesh
  labels: {app.kubernetes.io/name: dpmesh, app.kubernetes.io/component: shim}
spec:
  selector: {app.kubernetes.io/name: dpmesh, app.kubernetes.io/component: shim}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 7071}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dpmesh-shim
spec:
  replicas: 2
  selector:
    matchLabels: &labels {app.kubernetes.io/name: dpmesh, app.kubernetes.io/component: shim}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: shim
          image: dpmesh:control
          command: [dpctl, shim, --host, 0.0.0.0, --drain-timeout, "120"]
          env:
            - {name: DPCTL_SCHEDULER, value: "dpmesh-scheduler:7070,dpmesh-standby:7070"}
            - name: DPCTL_TOKEN
              valueFrom: {secretKeyRef: {name: dpmesh, key: token}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 7071}
          # Not /health, which fails while no replica is ready, just when the queue should hold requests.
          readinessProbe: {grpc: {port: 7071}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7071}, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 10}}  # for the Service to forget the pod before it refuses requests
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
