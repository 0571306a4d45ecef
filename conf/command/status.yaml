# @package _global_
json: false  # print one JSON object in place of the table
