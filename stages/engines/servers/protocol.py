"""What the driver of a server and the plug-ins in its ranks must agree on."""

PROTOCOL = 1  # the version of the requests that the driver sends to the ranks
ACTION = "refit:"  # marks a request to SGLang's weight checker as ours
