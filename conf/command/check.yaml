# @package _global_
checkpoint: null  # a folder, a file of weights, or a hub id
version: null     # to compare with; by default the newest
json: false       # print the report as JSON
