"""DeepSeek V4.1: the shared decoder, with Engram's tables and KV caches that layers share."""
