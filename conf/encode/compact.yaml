# For slow links: fewer bytes than planes, for more CPU time. Generators must hold whole chunks.
_target_: refit.stages.encode.compact.CompactEncode
