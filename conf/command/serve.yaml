# @package _global_
state: null  # the SQLite file; by default refit-control-PORT.sqlite in the working directory
cert_file: null  # with key_file, turns TLS on; both are PEM
key_file: null
allow_anonymous: false  # listen beyond loopback with no token
metrics_address: null  # HOST:PORT for Prometheus
max_message_bytes: 67108864
forget_after_s: 600  # how long a dead or closed generator stays listed
