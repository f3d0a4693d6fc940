"""What the adapters and parsers of DeepSeek V4 and V4.1 share."""
