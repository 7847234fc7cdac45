"""Prints the indexes of the GPUs over which `lockstep serve` spreads its replicas."""

from lockstep_generator.kernels.gpus import gpus_for_replicas

if __name__ == "__main__":
    print(*gpus_for_replicas())
