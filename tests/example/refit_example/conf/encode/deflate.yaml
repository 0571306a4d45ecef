_target_: refit_example.chunks.DeflateEncode
level: 1
