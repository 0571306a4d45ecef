_target_: refit_example.chunks.Crc32Checksum
