# @package _global_
dry_run: false  # only say what would be removed
