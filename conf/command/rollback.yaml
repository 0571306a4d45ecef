# @package _global_
version: null   # hold all who follow the newest version at this one
release: false  # end the hold
