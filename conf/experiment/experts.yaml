# @package _global_
# Replays recorded routing through a cache of experts. It needs gsparse[transformers].
defaults:
  - /study: experts

study:
  routing: null  # This is a file from the experiment `routing`; by default, the committed one.
  forms: [dense, "2:4"]  # There is also "2:4 int4", in which all experts fit even the smallest cache.
  tokens: 32  # So many are timed, from the start of each held-out text.
  architecture:  # These are the shapes of granite-3.1-1b-a400m. The routing gives the numbers of layers and experts.
    hidden_size: 1024
    intermediate_size: 512
    num_attention_heads: 16
    num_key_value_heads: 8
    vocab_size: 49155
    tie_word_embeddings: true
    attention_multiplier: 0.015625
    embedding_multiplier: 12.0
    residual_multiplier: 0.22
    logits_scaling: 6.0
