apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-generator
spec:
  # A new pod may have no GPU to start on until an old one has gone.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      containers:
        - name: service
          # Set here, since `images` cannot match the base's image once the base has renamed it.
          image: lockstep-generator-gpu
          env:
            # Not auto: a replica that fell back to its CPU would have another fingerprint.
            - name: LOCKSTEP_DEVICE
              value: cuda
          resources:
            limits:
              nvidia.com/gpu: 1
