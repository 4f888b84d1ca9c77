"""`export` and `chat`: the commands for a model that is already trained."""
