"""Models on disk: checkpoints, containers, packing, drives and mirrors."""
