# @package _global_
version: null  # by default every kept version
