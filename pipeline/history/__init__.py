"""What is stored: the numbered log, manifests, routes between versions, and clean-up."""
