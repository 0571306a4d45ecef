"""The gRPC control plane: server and clients."""
