# How a generator shares its downloads. It is built only when `address` or `cache_dir` is set.
_target_: refit.stages.backends.relay.store.ReadThroughStore
address: null  # HOST:PORT of a `refit relay`; for that command itself, where it listens
patience_s: 4  # if one answer, of up to 2 MiB, takes longer, the generator reads the store instead
cache_dir: ${cache_dir}
cache_bytes: ${cache_bytes}
timeout_s: ${timeout_s}
# A relay is protected as the control plane is.
token: ${control.token}
token_file: ${control.token_file}
tls: ${control.tls}
ca_file: ${control.ca_file}
