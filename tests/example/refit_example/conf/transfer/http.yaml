_target_: refit_example.transport.HttpTransfer
url: ${url}
