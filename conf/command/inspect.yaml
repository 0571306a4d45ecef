# @package _global_
tensors: false  # a line for each changed tensor, the costliest first
version: null   # whose tensors to show; by default the newest
top: null       # show only this many lines
json: false
