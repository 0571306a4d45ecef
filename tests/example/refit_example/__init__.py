"""All nine of Refit's stages, and a branch on each side, written from its public names alone.

python -m refit_example.server 8765 &
refit graph graph=example url=http://127.0.0.1:8765 database=versions.db run=demo
"""
