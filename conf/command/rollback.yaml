# @package _global_
version: null   # hold generators that follow the newest version at this one
release: false  # end the hold
