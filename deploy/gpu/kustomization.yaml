# The base, with one NVIDIA GPU for each generator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

images:
  - name: lockstep-generator
    newName: lockstep-generator-gpu

patches:
  - path: generator.yaml
