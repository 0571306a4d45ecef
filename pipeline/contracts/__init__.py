"""Everything that the author of a stage reads: the base classes, and the types in their signatures."""
