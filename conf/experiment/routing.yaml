# @package _global_
# Records which experts a model chooses, on the CPU, in routing.npz. It needs gsparse[transformers].
defaults:
  - /study: routing

study:
  model: ibm-granite/granite-3.1-1b-a400m-instruct  # This is a Hugging Face name or a folder.
  text: ???  # The model reads passages of this file.
  tokens: 128  # So many are recorded of each answer and each passage.
