"""The shard plan: the only place that does shard arithmetic. Standard library only."""
