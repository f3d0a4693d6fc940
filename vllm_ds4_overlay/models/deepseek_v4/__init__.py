"""DeepSeek V4: Flash, Pro and their conversions."""
