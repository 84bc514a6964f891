# Every pod needs the secret `dpmesh`, which is made by hand so that no token is ever committed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [scheduler.yaml, standby.yaml, replicas.yaml, shim.yaml]
images:
  - {name: dpmesh, newName: registry.example.com/dpmesh}
