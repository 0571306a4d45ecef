_target_: refit.stages.engines.servers.SglangServer
url: http://127.0.0.1:30000  # or several, with commas between them; or dns://NAME:PORT, or file://PATH
mode: retract  # requests in flight: retract (their KV is recomputed), in_place (it is kept; needs flush=false) or abort
flush: true  # empty the prefix cache
api_key: null  # the server's --admin-api-key
timeout_s: ${timeout_s}
