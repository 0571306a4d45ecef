# @package _global_
upstream: null  # HOST:PORT of another relay, to read from in place of the store
interval_s: 0.1  # between polls of the store's log
cert_file: null  # with key_file, turns TLS on; both are PEM
key_file: null
allow_anonymous: false  # listen beyond loopback with no token
