# @package _global_
out: null  # also draw it in this .svg file
