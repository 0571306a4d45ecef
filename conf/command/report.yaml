# @package _global_
out: report.html  # the file to write
columns: 200      # how many versions the heat maps read at most
