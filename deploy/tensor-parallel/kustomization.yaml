# The GPU deployment, with each generator on four GPUs of one node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../gpu

patches:
  - path: generator.yaml
