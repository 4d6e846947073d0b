"""float32_logits.py CHECKPOINT TOKENS.npy OUT.npy: transformers' logits. It runs in an environment of its own."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    checkpoint, tokens, out = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        np.save(out, model(torch.from_numpy(np.load(tokens))).logits.numpy())
