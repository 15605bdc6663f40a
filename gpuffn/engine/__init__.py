"""Runs sequences through a decoder: the scheduler, the cache's blocks, the runner and the sampler."""
