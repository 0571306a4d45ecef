"""Reading the histories that ModelExpress and slime write. They have no log and no digests of ours."""
