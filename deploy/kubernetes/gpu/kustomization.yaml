# The base, with one NVIDIA GPU for each replica and the image of `docker build --target cuda`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: registry.example.com/bnserve, newTag: 0.2.0-cuda}
patches:
  - path: deployment.yaml
