"""The generator as a gRPC service, around the engine's thread."""
