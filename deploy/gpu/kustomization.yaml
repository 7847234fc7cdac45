# The base, with one NVIDIA GPU for each generator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

# Add `newName` with your registry.
images:
  - name: lockstep-generator-gpu
    newTag: 0.1.0

patches:
  - path: generator.yaml
