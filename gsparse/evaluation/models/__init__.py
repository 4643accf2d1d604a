"""Measures whole models in PyTorch: perplexity, decoding and GCN training. See docs/torch.md."""
