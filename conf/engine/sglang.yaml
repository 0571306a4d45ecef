_target_: refit.stages.engines.servers.SglangServer
url: http://127.0.0.1:30000
mode: retract  # requests in flight: retract (their KV is recomputed), in_place (it is kept; needs flush=false) or abort
flush: true  # empty the prefix cache
api_key: null
timeout_s: ${timeout_s}
