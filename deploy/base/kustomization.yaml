# Two replicas of each service, on CPUs. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - tokenizer.yaml
  - generator.yaml
  - gateway.yaml

labels:
  - pairs:
      app.kubernetes.io/name: lockstep
    includeSelectors: true

# Add `newName` with your registry.
images:
  - name: lockstep-base
    newTag: 0.1.0
  - name: lockstep-generator
    newTag: 0.1.0

# A change here changes the map's name, which rolls the pods.
configMapGenerator:
  - name: lockstep
    literals:
      - LOCKSTEP_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - LOCKSTEP_DRAFT=HuggingFaceTB/SmolLM2-135M-Instruct

patches:
  - path: pods.yaml
    target:
      kind: Deployment
