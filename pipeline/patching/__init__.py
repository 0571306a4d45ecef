"""Building a verified patch from a history. Subscribers install it, and publishers restore their base with it."""
