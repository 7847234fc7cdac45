"""The gRPC stubs, generated from protos/ by `make stubs`."""
