"""Reading, writing and digesting live tensors, with one back end for host memory and one for any device."""
