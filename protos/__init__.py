"""The control plane's protocol. The *_pb2 files are generated; after changing a .proto, run in the repository root:

    python -m venv .venv-protoc && .venv-protoc/bin/pip install grpcio-tools==1.66.2
    .venv-protoc/bin/python -m grpc_tools.protoc -I .pkg --python_out=.pkg --pyi_out=.pkg .pkg/refit/protos/*.proto

Keep that version: its code loads on protobuf 5.29 and later, while a newer generator's needs a newer protobuf than
inference engines allow.
"""
