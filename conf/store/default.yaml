# One flat node for every store: the scheme of `uri` picks an entry of `schemes`, which takes the keys that it needs.

# A directory
fsync: true               # false is quicker, but a power cut may then damage the newest versions

# S3, Google Cloud Storage and Azure. Credentials come from each cloud's usual variables, profiles and roles.
endpoint_url: null        # http://HOST:PORT of a server other than the cloud's; for S3, AWS_ENDPOINT_URL works too
attempts: null            # of one request, within timeout_s; null is 8, and any number while it is being throttled

# S3 alone
region: null
profile: null
addressing_style: auto    # auto, path or virtual
part_bytes: 16777216      # larger objects are written and read in parts of this size
connections: 16           # parts in flight

# Mooncake
host: null                # this client's address; null takes the one that routes to the master
protocol: tcp
devices: ""
segment_bytes: null       # the memory that a writer lends; null is 1 GiB, and only if the cluster has none
pin: false                # true makes a put fail when the store is full, where it would evict
admin_port: 9003          # the master's --metrics_port, for listing

schemes:
  file:
    _target_: refit.stages.backends.stores.directory.DirectoryStore
    fsync: ${store.fsync}
  s3:
    _target_: refit.stages.backends.stores.s3.S3Store
    endpoint_url: ${store.endpoint_url}
    region: ${store.region}
    profile: ${store.profile}
    addressing_style: ${store.addressing_style}
    part_bytes: ${store.part_bytes}
    connections: ${store.connections}
    attempts: ${store.attempts}
    timeout_s: ${timeout_s}
  gs:
    _target_: refit.stages.backends.stores.cloud.CloudStore
    endpoint_url: ${store.endpoint_url}
    attempts: ${store.attempts}
    timeout_s: ${timeout_s}
  az:
    _target_: refit.stages.backends.stores.cloud.CloudStore
    endpoint_url: ${store.endpoint_url}
    attempts: ${store.attempts}
    timeout_s: ${timeout_s}
  mooncake:
    _target_: refit.stages.backends.stores.mooncake.MooncakeStore
    timeout_s: ${timeout_s}
    host: ${store.host}
    protocol: ${store.protocol}
    devices: ${store.devices}
    segment_bytes: ${store.segment_bytes}
    pin: ${store.pin}
    admin_port: ${store.admin_port}
