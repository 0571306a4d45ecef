defaults:
  - store@store           # used if there is a uri
  - _self_

_target_: refit.stages.transfer.nixl.NixlTransfer
sources: [peer, trainer, store]
peers_while_serving: false  # a generator that holds a version tries peers last: that read is in the pause, with no undo
serve: true               # be a peer to other generators
stall_s: 20               # give a source up when one window takes this long; at most half of timeout_s
drain_s: 10               # how long an install waits, still serving, for peers that read this generator
window_bytes: 16777216    # reads land in buffers of this size, which are set aside after a time-out
gap_bytes: 16384          # a smaller gap between two needed ranges is read through
