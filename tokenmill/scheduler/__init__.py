"""Plan shards, start or join Ray, dispatch and retry, and sum up. Only this imports Ray."""
