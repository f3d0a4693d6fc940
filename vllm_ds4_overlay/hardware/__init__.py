"""What is known of GPUs without asking one. Standard library only."""
