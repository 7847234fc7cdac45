apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-generator
spec:
  replicas: 1
  template:
    spec:
      containers:
        - name: service
          env:
            # The ranks are processes of this container, and listen only on its loopback.
            - name: LOCKSTEP_TENSOR_PARALLEL_SIZE
              value: "4"
          resources:
            limits: { nvidia.com/gpu: 4, cpu: "16", memory: 64Gi }
          volumeMounts:
            - name: shared-memory # NCCL needs more than a container's 64 MB.
              mountPath: /dev/shm
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
