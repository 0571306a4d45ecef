# @package _global_
suite: steps         # steps; ranks (CPU time and memory on 1, 2 and 4); planning (a 1T MoE); watchers; nixl
options: {}          # a suite's own arguments, as in +options.watchers=100 or +options.ranks=[1,8]
                     # nixl takes size, density and steps there
out: results         # each job adds a file to OUT/SUITE/
objective: null      # the column whose median a sweeper such as Optuna optimises, as in wire_bytes or seconds

workload: stepped    # stepped (noise on fp32 weights), optimizer (AdamW steps on `model`), pair or history
model: null          # a hub id or a checkpoint; null for a synthetic model of `size` bytes in `tensors` tensors
size: 256e6
tensors: 256
density: 0.01        # stepped: the share of the elements that a step changes, up to 1
sigma: null          # stepped: the noise itself, in place of a density
learning_rate: 1e-6  # optimizer
before: null         # pair: two checkpoints of one model, published in turn
after: null
history_uri: null    # history: a recorded run, whose versions are published again in order

compare: []          # more configurations to measure in the same run, each as overrides: ['graph=full workers=1']
steps: null          # measured, after the first version and `warmup` steps; null is 7, or all that a history has
warmup: 1
link_mbps: null      # put the store, a folder, behind a link of so many Mbit/s for each rank
device: cpu          # or cuda: where both sides keep their weights
trainers: 1          # ranks on each side; each holds an even share of every tensor's rows
tensor_parallel: 1
