# Needs the Secrets bnserve-store, bnserve-tokens and bnserve-tls: see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - scaling.yaml
labels:
  - pairs: {app.kubernetes.io/name: bnserve}
    includeSelectors: true
images:
  # The image that you built and pushed.
  - {name: bnserve, newName: registry.example.com/bnserve, newTag: 0.2.0}
