"""The gRPC services, under the names that they have on the wire."""

from dataclasses import dataclass

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from refit.protos import control_pb2, modelexpress_pb2


@dataclass(frozen=True)
class Service:
    name: str
    descriptor: ServiceDescriptor

    def method(self, name: str) -> MethodDescriptor:
        return self.descriptor.methods_by_name[name]


CONTROL = Service("refit.v1.Control", control_pb2.DESCRIPTOR.services_by_name["Control"])
MODELEXPRESS = Service("model_express.refit.RefitService", modelexpress_pb2.DESCRIPTOR.services_by_name["RefitService"])
