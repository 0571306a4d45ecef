_target_: refit_example.transport.HttpUpload
url: ${url}
