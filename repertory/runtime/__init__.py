"""What users call: the runtime, its blocking twin, and the tools that watch it."""
