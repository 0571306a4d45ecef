"""Places where objects outlive their writer."""
