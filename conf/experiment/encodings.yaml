# @package _global_
# refit bench experiment=encodings: what each encoding of a sparse delta costs in time, and saves in bytes.
compare: [encode=compact, encode.compression=lz4, encode.compression=none]
