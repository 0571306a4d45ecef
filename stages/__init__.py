"""The built-in stages, and the back ends that they share."""
