# @package _global_
model: null  # a hub id or a folder; null for a small model of our own
steps: 20
generators: 2  # replicas that sample
tensor_parallel: 1  # ranks in each of them
trainers: 1  # ranks that train, under FSDP2
learning_rate: null  # 3e-6 for the small model, 1e-6 for a pretrained one
rollouts: null  # from each generator at each step: 32 for the small model, 4 for a pretrained one
tokens: 8  # in each rollout
