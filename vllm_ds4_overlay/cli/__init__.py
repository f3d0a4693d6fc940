"""The `vllm-ds4` command: a thin module for each subcommand, with heavy imports inside."""
