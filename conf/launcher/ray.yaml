# Ray actors: on the Ray that this process is connected to, else at `address`, else on a private Ray on loopback.
_target_: refit.pipeline.launch.ray.RayLauncher
address: null  # "auto" or HOST:PORT
resources: {}  # for each rank, as in +launcher.resources.GPU=1
wait_s: 300  # for the cluster to have those free
