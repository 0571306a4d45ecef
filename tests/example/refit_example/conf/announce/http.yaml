_target_: refit_example.transport.HttpAnnounce
url: ${url}
