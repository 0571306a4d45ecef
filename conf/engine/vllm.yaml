_target_: refit.stages.engines.servers.VllmServer
url: http://127.0.0.1:8000  # or several, with commas between them; or dns://NAME:PORT, or file://PATH
mode: keep  # requests in flight: keep (they go on with the new weights), wait (they finish first) or abort
flush: true  # empty the prefix cache, and recompute the KV of kept requests
api_key: null
timeout_s: ${timeout_s}
