# A torchrun job on this host for each replica.
_target_: refit.pipeline.launch.local.TorchrunLauncher
threads: 1  # torch's threads in each rank, unless OMP_NUM_THREADS is set
prefix: []  # goes before each torchrun command
