"""The decoder that DeepSeek V4 and V4.1 share: its config's keys, its sizes and its tensors."""
