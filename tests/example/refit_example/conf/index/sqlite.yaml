_target_: refit_example.sqlite.SqliteIndex
path: ${database}
