import os

os.environ.setdefault(
    "HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY", "500ms"
)  # Monarch notices a death in 10 s otherwise
