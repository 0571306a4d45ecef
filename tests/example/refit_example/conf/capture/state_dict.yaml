_target_: refit_example.chunks.StateDictCapture
