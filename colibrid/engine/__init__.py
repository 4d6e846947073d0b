"""From token ids to tokens: scheduler, forward pass, KV store, sampling and text."""
