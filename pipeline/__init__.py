"""The core: data types, the stage contract, the graph, the publisher and the subscriber."""
