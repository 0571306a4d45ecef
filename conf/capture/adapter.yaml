defaults: [default, _self_]

_target_: refit.stages.capture.AdapterCapture
