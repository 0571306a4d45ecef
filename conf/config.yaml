defaults:
  - capture: default
  - diff: sparse
  - encode: planes
  - checksum: xxh3
  - upload: objects
  - index: log
  - announce: poll
  - transfer: store
  - install: in_place
  - optional refit_installed: stores  # the stores that other installed packages register
  - store: default
  - control: default
  - relay: default
  - launcher: local
  # What a subscriber can read without being told, whatever its own graph.
  - encode@decoders.planes: planes
  - encode@decoders.xor_zstd: xor_zstd
  - encode@decoders.raw: raw
  - encode@decoders.compact: compact
  - checksum@checksums.xxh3: xxh3
  - checksum@checksums.adler32: adler32
  - checksum@checksums.digest: digest
  - _self_
  - graph: sparse_delta
  - command: null
  - experiment: null

uri: null                 # a directory, s3://bucket/prefix, gs://..., az://... or mooncake://host:port/prefix
seed: null                # a checkpoint that both sides have; it becomes v0
run: null                 # names the history on a control plane; by default the uri
name: null                # names this generator there; by default host and process
timeout_s: 300            # the deadline of every wait
workers: null             # threads for kernels; by default the cores, up to 8; 0 runs all in the caller's thread
chunk_bytes: 16777216
memory_bytes: 4294967296  # for one version in flight; the rest goes to spill_dir
device_bytes: 268435456   # the most GPU memory for one version in flight; the rest is streamed
spill_dir: null           # by default the system's temporary folder
cache_dir: null           # a local folder through which a host's generator processes share each download
cache_bytes: 17179869184  # the most that cache_dir, or a relay, keeps
trace: null               # a JSON file for Perfetto, to which every publish and install is added
metrics_address: null     # HOST:PORT at which rank 0 serves its metrics to Prometheus

layout:                   # how a publisher arranges records, so that a tensor-parallel rank reads only its own
  bands: null             # the parts into which each tensor is cut; by default up to 8 if the trainer has several ranks.
                          # It is 4 or 2 if a rank's band would be under an eighth of chunk_bytes, or memory_bytes under
                          # 8 chunks for each band. 1 leaves tensors uncut, as does an upload that needs entire tensors
  # Parts of the names of tensors that engines split by column, or hold in full on every rank. Others are split by row.
  by_column: [o_proj, out_proj, down_proj, dense, dense_4h_to_h, fc2, w2, wo, linear_proj, linear_fc2]
  replicated: [gate, router, shared_expert_gate, q_a_proj, kv_a_proj_with_mqa]

retention:
  keep: null              # how many of the newest versions stay reachable; null deletes nothing
  keep_every: null        # every Nth version also stays, as a milestone
  grace_s: 86400          # how old orphaned objects must be before clean-up removes them

snapshot:
  mode: null              # beside, inline or never; by default what suits the upload stage
  every: null             # the most deltas between snapshots; by default one follows whenever the deltas are as large
  repair: true            # look for lost objects in the background, and make a snapshot at once if there are any.
                          # Each check reads back about an eighth of the second-newest version (64 KiB to 16 MiB), the
                          # layout, and files of up to 64 KiB

branches: {}              # more nodes: NAME: {_target_: ...}
wiring: {}                # NODE: {PORT: SOURCE}, for ports whose name or type does not say

tensors:                  # what refit.tensors() opens on the store
  _target_: refit.stages.backends.stores.tensors.TensorStore
