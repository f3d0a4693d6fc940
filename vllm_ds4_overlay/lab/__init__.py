"""Stand-ins for GPUs and weights: the simulator, the rehearsal and the demo."""
