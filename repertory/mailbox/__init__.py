"""Actors, calls, cancellation and wake-ups for trio and asyncio. Nothing here knows of graphs."""
