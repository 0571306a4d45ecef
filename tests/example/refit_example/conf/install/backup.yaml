_target_: refit_example.install.BackupInstall
