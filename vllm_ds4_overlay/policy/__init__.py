"""The rules that a dry run and a start share: what is refused, and what a launch gets."""
