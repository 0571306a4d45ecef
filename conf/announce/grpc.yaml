# Through `refit serve` at control.address: instant wake-ups, publisher.wait, refit status and read leases.
_target_: refit.stages.announce.GrpcAnnounce
interval_s: 0.1  # between looks at the log while the control plane is away
connected_interval_s: 2.0  # and while it is there, in case an announcement was lost
