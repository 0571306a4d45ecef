"""Sharing downloads: a cache for the processes of one host, and a relay for the hosts of a cluster or region."""
