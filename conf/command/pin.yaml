# @package _global_
version: null  # the version to keep
remove: false  # take its pin away
