# Monarch actors on this host. To use a mesh of your own, pass launcher=MonarchLauncher(mesh) in Python.
_target_: refit.pipeline.launch.monarch.MonarchLauncher
