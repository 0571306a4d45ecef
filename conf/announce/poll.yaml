# No server: a waiting generator looks at the store's log.
_target_: refit.stages.announce.PollAnnounce
interval_s: 0.1
max_interval_s: 1.0  # while nothing is new, the time between looks grows to this
