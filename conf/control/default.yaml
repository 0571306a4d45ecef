# The client of the control plane (`refit serve`). It is built only when `address` is set.
_target_: refit.stages.backends.control.Control
address: null  # HOST:PORT
token: null  # a bearer token; token_file keeps it out of process listings
token_file: null
tls: false  # true trusts the system's authorities
ca_file: null  # trust this PEM certificate instead; implies tls
ttl_s: 15  # a worker or lease that is not renewed for this long has expired
timeout_s: ${timeout_s}
