"""A million mixed calls on both loops, with cancels, errors, releases, reloads and worker kills."""
