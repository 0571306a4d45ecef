# @package _global_
version: null  # the version to keep
only: false    # keep it as a milestone, without the versions after it
remove: false  # take its pin away
