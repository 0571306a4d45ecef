# Child processes on this host.
_target_: refit.pipeline.launch.local.LocalLauncher
threads: 1  # torch's threads in each rank, unless OMP_NUM_THREADS is set
prefix: []  # goes before each command, as in [numactl, --cpunodebind=0]
