# @package _global_
# refit bench experiment=graphs: the three store graphs, step by step in one run.
compare: [graph=xor_delta, graph=full]
