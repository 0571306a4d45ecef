# No server: a waiting generator looks at the store's log.
_target_: refit.stages.announce.PollAnnounce
interval_s: 0.1
