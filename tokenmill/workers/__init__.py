"""Workers: a shard in, a committed part and a receipt out. Nothing here knows of Ray."""
